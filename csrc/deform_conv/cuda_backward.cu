// The convolution's backward sweep over a part of the column matrix.
//
// `columns` arrives holding its own gradient, grad_output · weight. The samples are sorted by cell,
// and a team takes a run of 32, with a chunk of channels in each lane. It keeps a cell's four input
// pixels and their gradients in registers while the cell lasts. For each sample it reads the row of
// `columns` once, and from that gets the input's, offset's and mask's gradients. It can then
// overwrite the row with the sample itself, from which cuBLAS gets the weight's gradient.
#include "cuda/scatter.cuh"
#include "cuda/sort.cuh"
#include "deform_conv/cuda_columns.cuh"

namespace unihead::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kRun = kWarpSize;

// Samples off the map still have gradients and columns to write. One bin would serialise their
// atomics. Also _SPARE_BINS in unihead_ops/ops/deform_conv/cuda.py.
constexpr int kSpareBins = 256;

struct BackwardParams {
  UNIHEAD_KEYWORDS(
    ColumnPart part;
    Sums sums;
    OptionalTensor<3> grad_offset, grad_mask;
    Tensor<1> workspace;
    bool refill_columns;
  )
};

struct Sweep : BackwardParams {
  SampleSort<int> sort;
  int team_size;
  unsigned blocks_per_plane;
};

template <class Coordinate>
__global__ void __launch_bounds__(kThreads) conv_count_kernel(const __grid_constant__ Sweep sweep) {
  const ColumnPart& part = sweep.part;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= part.planes() * part.samples()) return;
  const int plane = index / part.samples(), sample = index % part.samples();
  const Cell cell = part.locate<Coordinate>(part.plane(plane), sample).cell;
  const int bin = cell.is_empty() ? sweep.sort.bins - 1 - sample % kSpareBins : cell.anchor();
  sweep.sort.keep(plane, sample, sweep.sort.count(plane, bin));
}

__global__ void __launch_bounds__(kThreads) conv_place_kernel(const SampleSort<int> sort) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= sort.planes * sort.samples) return;
  sort.place(index / sort.samples, index % sort.samples, index % sort.samples);
}

// `dots` has each corner's product with the sample's gradient, over all channels.
template <class Coordinate>
__device__ __forceinline__ void write_gradients(const Sweep& sweep, int64_t image,
                                                const ConvSample& sample,
                                                const float (&dots)[kCorners]) {
  if (sweep.grad_offset) {
    auto* pairs =
        reinterpret_cast<Pair<Coordinate>*>(sweep.grad_offset.at<Coordinate>(image, sample.token));
    pairs[sample.index] = Pair<Coordinate>::of(sample.mask * sample.position.slope_y(dots),
                                               sample.mask * sample.position.slope_x(dots));
  }
  if (sweep.grad_mask) {
    store_as(sweep.grad_mask.at<Coordinate>(image, sample.token, sample.index),
             sample.position.blend(dots));
  }
}

// Scalar atomics take more registers than three blocks on a multiprocessor would leave.
template <class Chunk, class Coordinate, class Total>
__global__ void __launch_bounds__(kThreads, kHasVectorAtomics ? 3 : 2)
    conv_sweep_kernel(const __grid_constant__ Sweep sweep) {
  using T = typename Chunk::Element;
  const ColumnPart& part = sweep.part;
  const Team team(sweep.team_size);
  const int plane_index = blockIdx.x / sweep.blocks_per_plane;
  const Plane plane = part.plane(plane_index);
  const int run =
      blockIdx.x % sweep.blocks_per_plane * (kThreads / team.size) + team.index_in_block();
  const int channels = part.plane_channels(), pass_channels = team.size * Chunk::kSize;

  // Only a whole warp needs several passes over the channels. It has one sample in each lane for
  // the whole run, so `dots` carries over from pass to pass.
  float dots[kCorners] = {};
  for (int pass = 0; pass < channels; pass += pass_channels) {
    const bool has_channels = pass + team.lane * Chunk::kSize < channels;
    const int channel = plane.group * channels + pass + team.lane * Chunk::kSize;
    const Axis<const T> input = part.input_rows<T>(plane.image, channel);
    const Axis<T> columns = part.column_rows<T>(channel);
    RunningTotals<Chunk, Total> totals(sweep.sums, plane.image, channel,
                                       has_channels && sweep.sums);
    Corners<Chunk> corners = {};  // In the order of places.

    for (int round = 0; round < kRun; round += team.size) {
      const int position = run * kRun + round + team.lane;
      const ConvSample own =
          position < part.samples()
              ? part.locate<Coordinate>(plane, sweep.sort.sorted(plane_index, position))
              : ConvSample{};
      const Places own_places = Places::of(own.cell, Shares::scaled(own.position, own.mask));

#pragma unroll 1
      for (int first = 0; first < team.size; first += kMinTeam) {
        int rows[kMinTeam];
        Chunk gradients[kMinTeam];
#pragma unroll
        for (int i = 0; i < kMinTeam; ++i) {
          rows[i] = team.from(first + i, own.exists ? own.row : -1);
          gradients[i] = Chunk::load(columns.at(rows[i]), has_channels && rows[i] >= 0);
        }
        float parts[kMinTeam][kCorners];
#pragma unroll
        for (int i = 0; i < kMinTeam; ++i) {
          const Places places = own_places.from(first + i, team);
          totals.add(places, gradients[i], [&](int place) {
            const int token = places.token[place];
            corners.at[place] = Chunk::load(input.at(token), has_channels && token != kOffMap);
          });
          corners.dot_each(gradients[i], parts[i]);
          if (sweep.refill_columns && has_channels && rows[i] >= 0) {
            corners.blend_into(columns.at(rows[i]), places.shares);
          }
        }
        team.add_to_owners(parts, first, dots);
      }

      if (pass + pass_channels < channels) continue;
      Places::exchange(own.cell, dots);
      if (own.exists) write_gradients<Coordinate>(sweep, plane.image, own, dots);
#pragma unroll
      for (float& dot : dots) dot = 0;
    }
    totals.finish();
  }
}

template <class Chunk, class Coordinate, class Total>
void sort_and_sweep(const BackwardParams& params, const Context& context) {
  const ColumnPart& part = params.part;
  const int64_t planes = part.planes(), bins = part.conv.input.size[1] + kSpareBins;
  const int team = team_size<Chunk>(part.plane_channels());
  const Sweep sweep = {params, SampleSort<int>::in(params.workspace, planes, bins, part.samples()),
                       team,
                       static_cast<unsigned>(ceil_div(part.samples(), kThreads / team * kRun))};
  const Grid each_sample = {ceil_div(planes * part.samples(), kThreads), kThreads};
  sweep.sort.clear(context);
  launch(conv_count_kernel<Coordinate>, each_sample, sweep, context);
  sweep.sort.scan(context);
  launch(conv_place_kernel, each_sample, sweep.sort, context);
  launch(conv_sweep_kernel<Chunk, Coordinate, Total>, {planes * sweep.blocks_per_plane, kThreads},
         sweep, context);
}

void backward(const BackwardParams& params, const Context& context) {
  const ColumnPart& part = params.part;
  part.require_indexable();
  const auto with_types = [&]<class Chunk, class Total>() {
    with_coordinate<typename Chunk::Element>(part.conv.offset.dtype, [&]<class Coordinate>() {
      sort_and_sweep<Chunk, Coordinate, Total>(params, context);
    });
  };
  with_chunk_and_total(part.columns.dtype, part.is_wide(), params.sums, with_types);
}

const Kernel kBackward("deform_conv_backward", backward);

}  // namespace
}  // namespace unihead::gpu
