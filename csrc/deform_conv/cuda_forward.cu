// Deformable convolution as an implicit GEMM on tensor cores, with no column buffer.
//
// A block computes `kPixels` output pixels of one image, in patch order, by `kOutputs` channels.
// Each step covers 64 input channels of one tap. The taps are the inner loop, so that a patch's
// neighbourhood, at 128 bytes a pixel, stays in L1 for all of them.
//
// In a step, every warp multiplies its part of the tile, and blends its share of the next step's
// samples into the other buffer. Half of the warps do these in the opposite order, so that each
// scheduler always has both tensor-core and arithmetic work. A warp's gathers are in flight while
// it multiplies, and weights arrive by asynchronous copies. Shared rows are 128 bytes, with their
// 16-byte chunks swizzled by the row.
//
// `input` has aligned, contiguous channels, and `weight` is contiguous (outputs, kh, kw, channels).
#include <algorithm>

#include "deform_conv/cuda_sampler.cuh"

namespace unihead::gpu {
namespace {

constexpr int kMmaRows = 16, kMmaColumns = 8, kMmaDepth = 16;

// Starts the copy of one step's weights, as one group, and moves on to the next step.
template <class T, class Tile>
__device__ __forceinline__ void copy_weights(const Gemm& gemm, int first_output, Step& step,
                                             SwizzledRows<T, Tile::kOutputs>& weights) {
  const Tensor<4>& weight = gemm.conv.weight;
  const int channel = step.own_channel(gemm);
  const int column = step.tap * static_cast<int>(weight.size[3]) + max(channel, 0);
  const int own_row = threadIdx.x / kRowChunks;
  const auto rows = Axis<const T>::of(weight, 0).beside(column).from(first_output + own_row);
  const int rows_left = channel < 0 ? 0 : static_cast<int>(weight.size[0]) - first_output - own_row;
#pragma unroll
  for (int row = 0; row < Tile::kOutputs; row += Tile::kThreads / kRowChunks) {
    copy_async(weights.chunk(own_row + row, threadIdx.x % kRowChunks), rows.at(row),
               row < rows_left);
  }
  commit_copies();
  step.advance(gemm);
}

// A warp's part of the product.
template <class T, class Tile>
class Product {
 public:
  __device__ __forceinline__ void add(SwizzledRows<T, Tile::kPixels>& samples,
                                      SwizzledRows<T, Tile::kOutputs>& weights, int first_chunk) {
    const int lane = threadIdx.x % kWarpSize;
    uint32_t a[kDown][4], b[kAcross / 2][4];
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      load_matrices(a[m],
                    samples.chunk(first_row() + m * kMmaRows + lane % 16, first_chunk + lane / 16));
    }
#pragma unroll
    for (int pair = 0; pair < kAcross / 2; ++pair) {
      const int row = first_column() + (2 * pair + lane / 16) * kMmaColumns + lane % 8;
      load_matrices(b[pair], weights.chunk(row, first_chunk + lane / 8 % 2));
    }
#pragma unroll
    for (int n = 0; n < kAcross; ++n) {
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        mma<T>(sums_[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }

  __device__ __forceinline__ void store(const Tensor<1>& bias, int first_output,
                                        Storage<T, Tile>& storage) const {
    const int lane = threadIdx.x % kWarpSize;
    const auto bias_of = [&](int column) {
      const int output = first_output + column;
      return output < bias.size[0] ? to_float(*bias.at<T>(output)) : 0;
    };
#pragma unroll
    for (int n = 0; n < kAcross; ++n) {
      const int column = first_column() + n * kMmaColumns + lane % 4 * 2;
      const float left = bias_of(column), right = bias_of(column + 1);
#pragma unroll
      for (int half = 0; half < 2 * kDown; ++half) {
        const float* pair = &sums_[half / 2][n][half % 2 * 2];
        T* to = &storage.results[first_row() + half * kMmaRows / 2 + lane / 4][column];
        *reinterpret_cast<uint32_t*>(to) = pack<T>(pair[0] + left, pair[1] + right);
      }
    }
  }

 private:
  static constexpr int kDown = Tile::kWarpPixels / kMmaRows;
  static constexpr int kAcross = Tile::kWarpOutputs / kMmaColumns;

  __device__ __forceinline__ static int first_row() {
    return threadIdx.x / kWarpSize / Tile::kWarpColumns * Tile::kWarpPixels;
  }
  __device__ __forceinline__ static int first_column() {
    return threadIdx.x / kWarpSize % Tile::kWarpColumns * Tile::kWarpOutputs;
  }

  float sums_[kDown][kAcross][4] = {};
};

// Neighbouring lanes take whatever is adjacent in the output: channels, or else pixels. Each
// pixel's token is in `cells`.
template <class T, class Tile>
__device__ __forceinline__ void write_results(const Gemm& gemm, const Storage<T, Tile>& storage,
                                              int64_t image, int first_output) {
  constexpr int kChunks = Tile::kOutputs / kChunk;
  const Tensor<3>& output = gemm.conv.output;
#pragma unroll 1
  for (int item = threadIdx.x; item < Tile::kPixels * kChunks; item += Tile::kThreads) {
    const int row = gemm.wide_output ? item / kChunks : item % Tile::kPixels;
    const int column = (gemm.wide_output ? item % kChunks : item / Tile::kPixels) * kChunk;
    const int token = storage.cells[row].first;
    const int count = static_cast<int>(output.size[2]) - first_output - column;
    if (token < 0 || count <= 0) continue;
    const uint4 bits = *reinterpret_cast<const uint4*>(&storage.results[row][column]);
    auto* to = output.at<uint16_t>(image, token, first_output + column);
    if (gemm.wide_output) {
      *reinterpret_cast<uint4*>(to) = bits;
      continue;
    }
    const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i < count) to[i * output.stride[2]] = static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16);
    }
  }
}

template <class T, class Coordinate, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kMinBlocks)
    conv_gemm_kernel(const __grid_constant__ Gemm gemm) {
  require_ampere();
  constexpr int kStages = Tile::kWeightStages;
  auto& storage = shared_memory<Storage<T, Tile>>();
  auto& [samples, weights] = storage.operands;
  const unsigned pixel_tile = blockIdx.x / gemm.output_tiles;
  const int64_t image = pixel_tile / gemm.pixel_tiles;
  const int first_pixel = pixel_tile % gemm.pixel_tiles * Tile::kPixels;
  const int first_output = blockIdx.x % gemm.output_tiles * Tile::kOutputs;

  Step weight_step;
#pragma unroll 1
  for (int stage = 0; stage < kStages - 1; ++stage) {
    copy_weights<T, Tile>(gemm, first_output, weight_step, weights[stage]);
  }
  Sampler<T, Coordinate, Tile> sampler(gemm, storage, image, first_pixel);
  sampler.request();
  sampler.blend(samples[0]);
  sampler.request();

  // Warps 4 apart share a scheduler. The shuffle tells the compiler that a warp's lanes agree.
  const int blending_phase = __shfl_sync(kWholeWarp, threadIdx.x / (4 * kWarpSize) % 2, 0);
  Product<T, Tile> product;
#pragma unroll 1
  for (unsigned step = 0; step < static_cast<unsigned>(gemm.steps); ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // This step's operands are complete, and the last step's are free.
    copy_weights<T, Tile>(gemm, first_output, weight_step, weights[(step + kStages - 1) % kStages]);
#pragma unroll 1
    for (int phase = 0; phase < 2; ++phase) {
      if (phase == blending_phase) {
        sampler.blend(samples[(step + 1) % 2]);
        sampler.request();
      } else {
#pragma unroll
        for (int chunk = 0; chunk < kRowChunks; chunk += kMmaDepth / kChunk) {
          product.add(samples[step % 2], weights[step % kStages], chunk);
        }
      }
    }
  }

  wait_for_copies<0>();
  __syncthreads();  // The results take the operands' place.
  product.store(gemm.conv.bias, first_output, storage);
  if (threadIdx.x < Tile::kPixels) {
    storage.cells[threadIdx.x].first =
        OutputPixel::at(gemm.conv.output_levels, first_pixel + threadIdx.x).token;
  }
  __syncthreads();
  write_results(gemm, storage, image, first_output);
}

struct ForwardParams {
  UNIHEAD_KEYWORDS(
    DeformConvForwardParams conv;
    int tile_pixels, tile_outputs;
  )
};

template <class Tile>
bool launch_if_chosen(const ForwardParams& params, const Context& context) {
  if (params.tile_pixels != Tile::kPixels || params.tile_outputs != Tile::kOutputs) return false;
  static_assert(sizeof(Storage<Half, Tile>) <= kMaxSharedBytes);
  const DeformConvForwardParams& conv = params.conv;
  const int group_channels = static_cast<int>(conv.input.size[2] / conv.offset_groups);
  const Gemm gemm = {
      .conv = conv,
      .group_channels = group_channels,
      .steps = conv.offset_groups * ceil_div(group_channels, kDepth) * conv.taps(),
      .pixel_tiles = static_cast<unsigned>(ceil_div(conv.output.size[1], Tile::kPixels)),
      .output_tiles = static_cast<unsigned>(ceil_div(conv.output.size[2], Tile::kOutputs)),
      .wide_output = has_wide_rows(conv.output)};
  const Grid grid = {conv.output.size[0] * gemm.pixel_tiles * gemm.output_tiles, Tile::kThreads,
                     sizeof(Storage<Half, Tile>)};
  const auto launch_as = [&]<class T>(T) {
    with_coordinate<T>(conv.offset.dtype, [&]<class Coordinate>() {
      launch(conv_gemm_kernel<T, Coordinate, Tile>, grid, gemm, context);
    });
  };
  conv.input.dtype == DType::float16 ? launch_as(Half{}) : launch_as(BFloat16{});
  return true;
}

void forward(const ForwardParams& params, const Context& context) {
  const DeformConvForwardParams& conv = params.conv;
  require_indexable(conv.input_levels, std::max(conv.input.size[1], conv.output.size[1]));
  require(element_bytes(conv.input.dtype) == 2 && conv.groups == 1 &&
              conv.input.size[2] % (conv.offset_groups * kChunk) == 0 &&
              has_wide_rows(conv.input) && has_wide_rows(conv.weight),
          "the tensor-core convolution needs aligned 16-bit channels in one group");
  // Also TILES in unihead_ops/ops/deform_conv/cuda.py.
  require(launch_if_chosen<Tile<128, 256, 2, 4, 2>>(params, context) ||
              launch_if_chosen<Tile<64, 256, 2, 4, 2>>(params, context) ||
              launch_if_chosen<Tile<64, 128, 2, 4, 3>>(params, context) ||
              launch_if_chosen<Tile<32, 64, 2, 2, 3>>(params, context),
          "no tensor-core convolution has that tile");
}

const Kernel kForward("deform_conv_forward", forward);

}  // namespace
}  // namespace unihead::gpu
