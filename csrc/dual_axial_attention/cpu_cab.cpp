// The cross-axis aggregation block (CAB) on the CPU: two depthwise 3×3 convolutions of the values,
// added to what the attention kernels wrote.
//
// A thread streams through a run of consecutive tokens, with channels across the lanes. Each
// neighbour's values are read once for both axes.

#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "dual_axial_attention/params.h"

namespace unihead::cpu {
namespace {

constexpr int kTaps = 9, kAheadTokens = 6;

// Calls body(for_each_tap) for a token, where for_each_tap(use) calls use(tap, distance in tokens)
// for each tap that falls on its map. Inside the map, that is unrolled.
template <class Body>
UNIHEAD_INLINE void with_taps(int64_t row, int64_t column, int64_t height, int64_t width,
                              Body body) {
  if (0 < row && row + 1 < height && 0 < column && column + 1 < width) {
    return body([=](auto use) {
      unroll<kTaps>([&](auto tap) { use(tap, (tap / 3 - 1) * width + (tap % 3 - 1)); });
    });
  }
  body([=](auto use) {
    for (int tap = 0; tap < kTaps; ++tap) {
      const int64_t down = tap / 3 - 1, right = tap % 3 - 1, y = row + down, x = column + right;
      if (0 <= y && y < height && 0 <= x && x < width) use(tap, down * width + right);
    }
  });
}

// Calls body(token, the first token that a later one will read from memory, for_each_tap).
template <class Body>
UNIHEAD_INLINE void for_each_token(const Levels& levels, Range tokens, Body body) {
  for (int level = 0; level < levels.count; ++level) {
    const int64_t first = levels.start[level], width = levels.width[level];
    const Range own = tokens.within({first, levels.start[level + 1]});
    if (own.size() <= 0) continue;
    Range{own.begin - first, own.end - first}.for_each_group(width, [&](int64_t row, Range cells) {
      for (int64_t cell = cells.begin; cell < cells.end; ++cell) {
        with_taps(row, cell - row * width, levels.height[level], width, [&](auto for_each_tap) {
          body(first + cell, first + cell + width + kAheadTokens, for_each_tap);
        });
      }
    });
  }
}

// Calls body(head, channel, its index among all heads' channels, lanes).
template <class T, class Body>
UNIHEAD_INLINE void for_each_channel_vector(int64_t heads, int64_t head_size, Body body) {
  for (int64_t head = 0; head < heads; ++head) {
    for_each_vector<T>(head_size, [&](int64_t channel, auto lanes) {
      body(head, channel, head * head_size + channel, lanes);
    });
  }
}

// The kernels copy what they need of `p`, since any vector store might be thought to change it.
template <class T>
__attribute__((flatten)) void add_cab(const CabForwardParams& p, int64_t image, Range tokens) {
  const auto v = p.v;
  const auto out = p.out;
  const auto taps = p.cab_taps;
  const auto bias = p.cab_bias;
  const int64_t channels = taps.size[2];
  for_each_token(p.sizes, tokens, [&](int64_t token, int64_t ahead, auto for_each_tap) {
    for_each_channel_vector<T>(
        v.size[2], v.size[3], [&](auto head, auto channel, auto flat, auto lanes) {
          const T* centre = v.at<T>(image, token, head) + channel;
          prefetch(centre + (ahead - token) * v.stride[1]);
          Vec<T> sums[2] = {};
          for_each_tap([&](int tap, int64_t step) {
            const Vec<T> value = load(centre + step * v.stride[1], lanes);
            unroll<2>([&](int axis) {
              sums[axis] +=
                  value * load(taps.at<T>() + (axis * kTaps + tap) * channels + flat, lanes);
            });
          });
          unroll<2>([&](int axis) {
            T* to = out.at<T>(image, token, axis, head) + channel;
            prefetch(to + kAheadTokens * out.stride[1]);
            if (bias) sums[axis] += load(bias.at<T>(axis) + flat, lanes);
            add_to(to, sums[axis], lanes);
          });
        });
  });
}

template <class T>
__attribute__((flatten)) void add_cab_gradients(const CabBackwardParams& p, int64_t image,
                                                Range tokens, T* shares) {
  const auto v = p.v;
  const auto grad_v = p.grad_v;
  const auto grad_out = p.grad_out;
  const auto taps = p.cab_taps;
  const int64_t channels = taps.size[2];
  if (shares) std::fill_n(shares, 2 * (kTaps + 1) * channels, T{});
  for_each_token(p.sizes, tokens, [&](int64_t token, int64_t ahead, auto for_each_tap) {
    for_each_channel_vector<T>(
        v.size[2], v.size[3], [&](auto head, auto channel, auto flat, auto lanes) {
          const auto add = [&](T* to, Vec<T> vector) { add_to(to, vector, lanes); };
          const auto share = [&](int axis, int row) {
            return shares + (axis * (kTaps + 1) + row) * channels + flat;
          };
          const Vec<T> value = load(v.at<T>(image, token, head) + channel, lanes);
          prefetch(v.at<T>(image, token + kAheadTokens, head) + channel);
          if (grad_v) prefetch(grad_v.at<T>(image, token + kAheadTokens, head) + channel);
          Vec<T> sums[2] = {};
          unroll<2>([&](int axis) {
            prefetch(grad_out.at<T>(image, ahead, axis, head) + channel);
            const T* centre = grad_out.at<T>(image, token, axis, head) + channel;
            if (shares) add(share(axis, kTaps), load(centre, lanes));
            for_each_tap([&](int mirrored, int64_t step) {
              const int tap = kTaps - 1 - mirrored;  // By which that neighbour read this token.
              const Vec<T> grad = load(centre + step * grad_out.stride[1], lanes);
              sums[axis] +=
                  grad * load(taps.at<T>() + (axis * kTaps + tap) * channels + flat, lanes);
              if (shares) add(share(axis, tap), grad * value);
            });
          });
          if (grad_v) add(grad_v.at<T>(image, token, head) + channel, sums[0] + sums[1]);
        });
  });
}

// Calls body(T{}, image, run, its tokens).
template <class Params, class Body>
void for_each_run(const Params& p, const Context& context, Body body) {
  with_real_type(p.v.dtype, [&](auto zero) {
    parallel_for(context, p.batch() * p.runs, [&](int64_t task) {
      body(zero, task / p.runs, task % p.runs, Range::share(task % p.runs, p.runs, p.tokens()));
    });
  });
}

void forward(const CabForwardParams& p, const Context& context) {
  for_each_run(p, context, [&]<class T>(T, int64_t image, int64_t, Range tokens) {
    add_cab<T>(p, image, tokens);
  });
}

void backward(const CabBackwardParams& p, const Context& context) {
  for_each_run(p, context, [&]<class T>(T, int64_t image, int64_t run, Range tokens) {
    add_cab_gradients(p, image, tokens, p.cab_shares ? p.cab_shares.at<T>(image, run) : nullptr);
  });
}

const Kernel kForward("dual_axial_cab_forward", forward);
const Kernel kBackward("dual_axial_cab_backward", backward);

}  // namespace
}  // namespace unihead::cpu
