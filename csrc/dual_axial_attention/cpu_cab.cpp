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

constexpr int kTaps = 9;

// The taps of one token that fall on its map.
struct Neighbours {
  int count = 0;
  int tap[kTaps];
  int64_t step[kTaps];  // In tokens.

  Neighbours(const Levels& levels, int64_t token) {
    const int level = levels.level_of(token);
    const int64_t height = levels.height[level], width = levels.width[level];
    const int64_t cell = token - levels.start[level], row = cell / width, column = cell % width;
    for (int index = 0; index < kTaps; ++index) {
      const int down = index / 3 - 1, right = index % 3 - 1;
      if (row + down < 0 || row + down >= height) continue;
      if (column + right < 0 || column + right >= width) continue;
      tap[count] = index;
      step[count++] = down * width + right;
    }
  }
};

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
__attribute__((flatten)) void add_cab(const CabForwardParams& p, int64_t image, int64_t begin,
                                      int64_t end) {
  const auto v = p.v;
  const auto out = p.out;
  const auto taps = p.cab_taps;
  const auto bias = p.cab_bias;
  for (int64_t token = begin; token < end; ++token) {
    const Neighbours near(p.sizes, token);
    for_each_channel_vector<T>(
        v.size[2], v.size[3], [&](auto head, auto channel, auto flat, auto lanes) {
          const T* centre = v.at<T>(image, token, head) + channel;
          Vec<T> sums[2] = {};
          for (int index = 0; index < near.count; ++index) {
            const Vec<T> value = load(centre + near.step[index] * v.stride[1], lanes);
            unroll<2>([&](int axis) {
              sums[axis] += value * load(taps.at<T>(axis, near.tap[index]) + flat, lanes);
            });
          }
          unroll<2>([&](int axis) {
            if (bias) sums[axis] += load(bias.at<T>(axis) + flat, lanes);
            add_to(out.at<T>(image, token, axis, head) + channel, sums[axis], lanes);
          });
        });
  }
}

template <class T>
__attribute__((flatten)) void add_cab_gradients(const CabBackwardParams& p, int64_t image,
                                                int64_t begin, int64_t end, T* shares) {
  const auto v = p.v;
  const auto grad_v = p.grad_v;
  const auto grad_out = p.grad_out;
  const auto taps = p.cab_taps;
  const int64_t channels = taps.size[2];
  if (shares) std::fill_n(shares, 2 * (kTaps + 1) * channels, T{});
  for (int64_t token = begin; token < end; ++token) {
    const Neighbours near(p.sizes, token);
    for_each_channel_vector<T>(
        v.size[2], v.size[3], [&](auto head, auto channel, auto flat, auto lanes) {
          const auto add = [&](T* to, Vec<T> vector) { add_to(to, vector, lanes); };
          const auto share = [&](int axis, int row) {
            return shares + (axis * (kTaps + 1) + row) * channels + flat;
          };
          const Vec<T> value = load(v.at<T>(image, token, head) + channel, lanes);
          Vec<T> sums[2] = {};
          unroll<2>([&](int axis) {
            const T* centre = grad_out.at<T>(image, token, axis, head) + channel;
            if (shares) add(share(axis, kTaps), load(centre, lanes));
            for (int index = 0; index < near.count; ++index) {
              const int tap =
                  kTaps - 1 - near.tap[index];  // The neighbour sees this token mirrored.
              const Vec<T> grad = load(centre + near.step[index] * grad_out.stride[1], lanes);
              sums[axis] += grad * load(taps.at<T>(axis, tap) + flat, lanes);
              if (shares) add(share(axis, tap), grad * value);
            }
          });
          if (grad_v) add(grad_v.at<T>(image, token, head) + channel, sums[0] + sums[1]);
        });
  }
}

// Cuts each image into `runs` runs, and calls body(T{}, image, run, first token, end).
template <class Body>
void for_each_run(const DualAxialParams& p, const Context& context, int64_t runs, Body body) {
  const int64_t length = ceil_div(p.tokens(), runs);
  with_real_type(p.v.dtype, [&](auto zero) {
    parallel_for(context, p.batch() * runs, [&](int64_t task) {
      const int64_t run = task % runs;
      body(zero, task / runs, run, run * length, std::min((run + 1) * length, p.tokens()));
    });
  });
}

// Long enough that the rows above and below are mostly still in this thread's cache.
constexpr int64_t kRunTokens = 1024;

void forward(const CabForwardParams& p, const Context& context) {
  for_each_run(p, context, ceil_div(p.tokens(), kRunTokens),
               [&]<class T>(T, int64_t image, int64_t, int64_t begin, int64_t end) {
                 add_cab<T>(p, image, begin, end);
               });
}

void backward(const CabBackwardParams& p, const Context& context) {
  const int64_t runs = p.cab_shares ? p.cab_shares.size[1] : ceil_div(p.tokens(), kRunTokens);
  for_each_run(p, context, runs,
               [&]<class T>(T, int64_t image, int64_t run, int64_t begin, int64_t end) {
                 add_cab_gradients(p, image, begin, end,
                                   p.cab_shares ? p.cab_shares.at<T>(image, run) : nullptr);
               });
}

const Kernel kForward("dual_axial_cab_forward", forward);
const Kernel kBackward("dual_axial_cab_backward", backward);

}  // namespace
}  // namespace unihead::cpu
