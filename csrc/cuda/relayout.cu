// Copies tokens, (batch, tokens, channels), between layouts: from any strides to channels-last for
// the gathers, and from the accumulated `Sums` to a gradient with any strides.
//
// A block moves 64 tokens × 8 chunks, a chunk a thread. A warp has 16 tokens × 2 chunks, which
// fills whole 32-byte sectors on a channel-first side and on a channels-last side alike, so the
// transposition needs no shared memory.
#include "cuda/scatter.cuh"

namespace unihead::gpu {
namespace {

constexpr int kTokens = 64, kChunks = 8, kThreads = kTokens * kChunks;

struct AnyTokens {
  Tensor<3> tensor;

  template <class T, int N>
  __device__ __forceinline__ void load(int64_t image, int64_t token, int channel, int count,
                                       float (&values)[N]) const {
    const T* from = tensor.at<T>(image, token, channel);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = to_float(i < count ? from[i * tensor.stride[2]] : T{});
  }
};

// Rows of sums are padded, so a whole chunk can always be read.
template <class Total>
struct Summed : Sums {
  template <class T, int N>
  __device__ __forceinline__ void load(int64_t image, int64_t token, int channel, int,
                                       float (&values)[N]) const {
    const Total* from = sums.at<Total>(image, token) + slot<T>(channel);
    if constexpr (std::is_same_v<Total, Fixed>) {
      const float unit = bound() < INFINITY ? 1 / fixed_scale() : NAN;
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = from[slot<T>(i)] * unit + fault();
    } else {
#pragma unroll
      for (int i = 0; i < N; i += 4) {
        const auto quad = WideChunk<float>::load(from + slot<T>(i), true);
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i + j] = quad[j];
      }
    }
  }
};

template <class Source>
struct Copy {
  Source source;
  Tensor<3> target;
  bool wide_target;
  unsigned token_tiles, channel_tiles;
};

template <class T, class Source>
__global__ void __launch_bounds__(kThreads) relayout_kernel(const Copy<Source> copy) {
  using Chunk = WideChunk<T>;
  const Tensor<3>& target = copy.target;
  const unsigned tile = blockIdx.x / copy.channel_tiles;
  const int64_t image = tile / copy.token_tiles;
  const int64_t token = int64_t{tile % copy.token_tiles} * kTokens + threadIdx.x / 2 % kTokens;
  const int chunk = threadIdx.x / (2 * kTokens) * 2 + threadIdx.x % 2;
  const int channel = (blockIdx.x % copy.channel_tiles * kChunks + chunk) * Chunk::kSize;
  const int count = static_cast<int>(target.size[2]) - channel;
  if (token >= target.size[1] || count <= 0) return;

  float values[Chunk::kSize];
  copy.source.template load<T>(image, token, channel, count, values);
  T* to = target.at<T>(image, token, channel);
  if (copy.wide_target) return Chunk::store(to, values);
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) {
    if (i < count) store_as(to + i * target.stride[2], values[i]);
  }
}

template <class Source>
void relayout(const Source& source, const Tensor<3>& target, const Context& context) {
  with_element(target.dtype, [&]<class T>() {
    const int64_t token_tiles = ceil_div(target.size[1], kTokens);
    const int64_t channel_tiles = ceil_div(target.size[2], kChunks * WideChunk<T>::kSize);
    const Copy<Source> copy = {source, target, has_wide_rows(target),
                               static_cast<unsigned>(token_tiles),
                               static_cast<unsigned>(channel_tiles)};
    launch(relayout_kernel<T, Source>, {target.size[0] * token_tiles * channel_tiles, kThreads},
           copy, context);
  });
}

struct CopyParams {
  UNIHEAD_KEYWORDS(
    Tensor<3> target, source;  // Of one type.
  )
};

struct FinishParams {
  UNIHEAD_KEYWORDS(
    Tensor<3> target, sums;
    OptionalTensor<1> range;
  )
};

void copy_tokens(const CopyParams& params, const Context& context) {
  relayout(AnyTokens{params.source}, params.target, context);
}

void finish_sums(const FinishParams& params, const Context& context) {
  const Sums sums = {{params.sums}, params.range};
  if (sums.is_fixed()) return relayout(Summed<Fixed>{sums}, params.target, context);
  relayout(Summed<float>{sums}, params.target, context);
}

const Kernel kCopyTokens("copy_tokens", copy_tokens);
const Kernel kFinishSums("finish_sums", finish_sums);

}  // namespace
}  // namespace unihead::gpu
