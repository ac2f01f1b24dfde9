// Deformable attention's backward pass.
//
// The first kernel gathers as the forward pass does, and gives the locations' and weights'
// gradients. Where samples are sparse, as in a decoder, it also sends each one to the value's
// gradient. Given a workspace, it counts them instead. They are then sorted by cell, and in the
// last kernel a team sums a run of 64 in registers, with a chunk of one head's channels in each
// lane.
#include "cuda/scatter.cuh"
#include "cuda/sort.cuh"
#include "deform_attn/cuda_queries.cuh"

namespace unihead::gpu {
namespace {

constexpr int kScatterThreads = 128;
constexpr int kRun = 64;

// Also _RECORD_BYTES in unihead_ops/ops/deform_attn/cuda.py.
struct alignas(16) Record {
  float x, y, weight;
  uint32_t source;  // query · kMaxLevels + level
};

struct BackwardParams {
  UNIHEAD_KEYWORDS(
    DeformAttnBackwardParams attn;  // With a reference, `grad_weights` is float32.
    Sums sums;
    OptionalTensor<1> workspace;
    int threads;
  )
};

struct Backward : BackwardParams {
  Window window;
  SampleSort<Record> sort;
  QueryGrid grid;
  int scatter_team_size;
  unsigned blocks_per_plane;

  __device__ __forceinline__ int64_t plane(const Query& query) const {
    return query.image * attn.value.size[2] + query.head;
  }
};

template <class Chunk>
__device__ __forceinline__ void send_sample(const Axis<float>& rows, const Cell& cell,
                                            const Shares& shares, const Chunk& gradient) {
#pragma unroll
  for (int corner = 0; corner < kCorners; ++corner) {
    float terms[Chunk::kSize];
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) terms[i] = shares.of[corner] * gradient[i];
    if (cell.has(corner)) send<typename Chunk::Element>(rows.at(cell.token(corner)), terms);
  }
}

// Visits the `count` samples that the team's lanes hold. Each lane gets the products of its own
// sample's corners with the output's gradient.
template <class Chunk>
__device__ __forceinline__ void visit_round(const Backward& backward, const Query& query,
                                            const Team& team, const AttnSample& own, int count,
                                            float (&dots)[kCorners]) {
  using T = typename Chunk::Element;
  const DeformAttnBackwardParams& attn = backward.attn;
  const int head_size = static_cast<int>(attn.value.size[3]);
  const T* grad_output = attn.grad_output.at<T>(query.image, query.index, query.head);

  for (int pass = 0; pass < head_size; pass += team.size * Chunk::kSize) {
    const int channel = pass + team.lane * Chunk::kSize;
    const bool wanted = query.exists && channel < head_size;
    const Chunk gradient = Chunk::load(grad_output + channel, wanted);
    if (attn.grad_locations || attn.grad_weights) {
      const Axis<const T> values = query.rows_of<T>(attn.value, channel);
#pragma unroll 1
      for (int first = 0; first < count; first += kMinTeam) {
        float parts[kMinTeam][kCorners];
#pragma unroll
        for (int i = 0; i < kMinTeam; ++i) {
          Corners<Chunk>::gather(values, own.cell.from(first + i, team), wanted)
              .dot_each(gradient, parts[i]);
        }
        team.add_to_owners(parts, first, dots);
      }
    }
    if (backward.sums && !backward.workspace) {
      const auto rows = backward.sums.rows<T, float>(query.image, query.head * head_size + channel);
      const Shares own_shares = Shares::scaled(own.position, own.weight);
#pragma unroll 1
      for (int owner = 0; owner < count; ++owner) {
        const Cell cell = own.cell.from(owner, team);
        send_sample(rows, wanted ? cell : Cell{}, own_shares.from(owner, team), gradient);
      }
    }
  }
}

template <class Chunk, class Coordinate, bool kFused>
__global__ void __launch_bounds__(kMaxQueryThreads, 1)
    attn_backward_kernel(const __grid_constant__ Backward backward) {
  const DeformAttnBackwardParams& attn = backward.attn;
  const Team team(backward.grid.team_size);
  const LevelTable& table = LevelTable::load(attn);
  const Query query(attn, backward.grid, table, team);
  const Samples<Coordinate, kFused> samples(attn, backward.window, table, query, team);
  using GradWeight = std::conditional_t<kFused, float, Coordinate>;
  const auto grad_locations = query.pairs_of<Coordinate>(attn.grad_locations);
  const auto grad_weights = query.entries_of<GradWeight>(attn.grad_weights);
  const int64_t plane = backward.plane(query);

  float expectation = 0;  // Of the weights' gradients, under the weights.
  for (int round = 0; round < samples.count; round += team.size) {
    const int sample = round + team.lane;
    const AttnSample own = samples.locate(sample);
    const bool exists = query.exists && sample < samples.count;
    const bool is_sorted = exists && backward.workspace;
    const auto ticket =
        backward.sort.count(plane, is_sorted && !own.cell.is_empty() ? own.cell.anchor() : kNoBin);

    float dots[kCorners] = {};
    visit_round<Chunk>(backward, query, team, own, min(team.size, samples.count - round), dots);

    if (is_sorted) backward.sort.keep(plane, query.index * samples.count + sample, ticket);
    if (exists && attn.grad_locations) {
      *grad_locations.at(sample) =
          Pair<Coordinate>::of(own.weight * own.scale_x * own.position.slope_x(dots),
                               own.weight * own.scale_y * own.position.slope_y(dots));
    }
    if (exists && attn.grad_weights) {
      const float gradient = own.position.blend(dots);
      store_as(grad_weights.at(sample), gradient);
      expectation += own.weight * gradient;
    }
  }

  if (!kFused || !attn.grad_weights) return;
  // Through the softmax. Each thread corrects the entries that it wrote itself.
  expectation = team.sum(expectation);
#pragma unroll 1
  for (int sample = team.lane; sample < samples.count && query.exists; sample += team.size) {
    GradWeight* gradient = grad_weights.at(sample);
    store_as(gradient, samples.weight(sample) * (to_float(*gradient) - expectation));
  }
}

template <class Coordinate, bool kFused>
__global__ void __launch_bounds__(kMaxQueryThreads)
    attn_place_kernel(const __grid_constant__ Backward backward) {
  const Team team(backward.grid.team_size);
  const LevelTable& table = LevelTable::load(backward.attn);
  const Query query(backward.attn, backward.grid, table, team);
  const Samples<Coordinate, kFused> samples(backward.attn, backward.window, table, query, team);
  for (int sample = team.lane; sample < samples.count && query.exists; sample += team.size) {
    const AttnSample own = samples.locate(sample);
    const uint32_t source = static_cast<uint32_t>(query.index) * kMaxLevels + own.level;
    backward.sort.place(backward.plane(query), query.index * samples.count + sample,
                        {own.x, own.y, own.weight, source});
  }
}

template <class Chunk, class Total>
__global__ void __launch_bounds__(kScatterThreads, 4)
    attn_scatter_kernel(const __grid_constant__ Backward backward) {
  using T = typename Chunk::Element;
  const DeformAttnBackwardParams& attn = backward.attn;
  const LevelTable& table = LevelTable::load(attn);
  const Team team(backward.scatter_team_size);
  const unsigned plane = blockIdx.x / backward.blocks_per_plane;
  const unsigned heads = static_cast<unsigned>(attn.value.size[2]);
  const int64_t image = plane / heads;
  const int head = plane % heads, head_size = static_cast<int>(attn.value.size[3]);
  const int block_start =
      blockIdx.x % backward.blocks_per_plane * (kScatterThreads / team.size) * kRun;
  const int total = backward.sort.total(plane);
  if (block_start >= total) return;

  const int own_start = block_start + team.index_in_block() * kRun + team.lane;
  const auto record_of = [&](int round) {
    constexpr Record kOffTheMap = {-1, -1, 0, 0};
    const bool exists = round < kRun && own_start + round < total;
    return exists ? backward.sort.sorted(plane, own_start + round) : kOffTheMap;
  };

  for (int pass = 0; pass < head_size; pass += team.size * Chunk::kSize) {
    const int channel = pass + team.lane * Chunk::kSize;
    const bool wanted = channel < head_size;
    const auto grad_output = Axis<const T>::of(attn.grad_output, 1, image, 0, head).beside(channel);
    RunningTotals<Chunk, Total> totals(backward.sums, image, head * head_size + channel, wanted);
    Record next = record_of(0);
#pragma unroll 1
    for (int round = 0; round < kRun; round += team.size) {
      const Record own = next;
      next = record_of(round + team.size);
      const LevelTable::Entry level = table.levels[own.source % kMaxLevels];
      const Bilinear<float> position(own.y, own.x, level.height, level.width);
      const Places own_places = Places::of(Cell::of(position, level.start, level.width),
                                           Shares::scaled(position, own.weight));
#pragma unroll 1
      for (int first = 0; first < team.size; first += kMinTeam) {
        Chunk gradients[kMinTeam];
#pragma unroll
        for (int i = 0; i < kMinTeam; ++i) {
          const int query = team.from(first + i, own.source / kMaxLevels);
          gradients[i] = Chunk::load(grad_output.at(query), wanted);
        }
#pragma unroll
        for (int i = 0; i < kMinTeam; ++i) {
          totals.add(own_places.from(first + i, team), gradients[i], [](int) {});
        }
      }
    }
    totals.finish();
  }
}

template <class Chunk, class Coordinate, bool kFused>
void differentiate_and_sort(Backward backward, const Context& context) {
  const DeformAttnBackwardParams& attn = backward.attn;
  if (backward.workspace) backward.sort.clear(context);
  backward.grid = QueryGrid::of(attn, backward.threads, team_size<Chunk>(attn.value.size[3]));
  launch(attn_backward_kernel<Chunk, Coordinate, kFused>, backward.grid.grid(attn), backward,
         context);
  if (!backward.workspace) return;

  backward.sort.scan(context);
  backward.grid = QueryGrid::of(attn, backward.threads, kMinTeam);
  launch(attn_place_kernel<Coordinate, kFused>, backward.grid.grid(attn), backward, context);
}

void scatter(Backward backward, bool wide, const Context& context) {
  const DeformAttnBackwardParams& attn = backward.attn;
  with_chunk_and_total(attn.value.dtype, wide, backward.sums, [&]<class Chunk, class Total>() {
    backward.scatter_team_size = team_size<Chunk>(attn.value.size[3]);
    backward.blocks_per_plane =
        ceil_div(backward.sort.samples, kScatterThreads / backward.scatter_team_size * kRun);
    const Grid grid = {backward.sort.planes * backward.blocks_per_plane, kScatterThreads,
                       sizeof(LevelTable)};
    launch(attn_scatter_kernel<Chunk, Total>, grid, backward, context);
  });
}

void backward(const BackwardParams& params, const Window& window, const Context& context) {
  const DeformAttnBackwardParams& attn = params.attn;
  const auto [batch, queries, heads, samples] = attn.weights.size;
  const bool wide = has_wide_rows(attn.value) && has_wide_rows(attn.grad_output);
  require(params.workspace || !params.sums.is_fixed(), "fixed-point sums need the sort");
  Backward backward = {params, window};
  if (params.workspace) {
    require(queries <= 1 << 28, "an image may have at most 2^28 queries");
    backward.sort = SampleSort<Record>::in(params.workspace, batch * heads, attn.value.size[1],
                                           queries * samples);
  }
  with_chunk(attn.value.dtype, wide, [&]<class Chunk>() {
    with_samples<typename Chunk::Element>(attn, [&]<class Coordinate, bool kFused>() {
      differentiate_and_sort<Chunk, Coordinate, kFused>(backward, context);
    });
  });
  if (params.workspace) scatter(backward, wide, context);
}

const AttentionKernels<BackwardParams, backward> kBackward("deform_attn_backward",
                                                           "dcnv3_backward");

}  // namespace
}  // namespace unihead::gpu
