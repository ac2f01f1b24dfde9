// The arguments of multi-scale deformable attention, on every device.
//
// A query's samples of one head run level by level, `points.value[level]` on each. They come in
// one of two forms. Without `reference`, `locations` are (x, y) in [0, 1] and `weights` are final.
// With it, `locations` are offsets from the reference, `weights` are logits that the kernel puts
// through a softmax over the samples, and the gradients are those of the offsets and logits.
// DCNv3 runs on the same kernels, with its own places for the samples: see window.h.
#pragma once

#include "common/bilinear.h"
#include "common/kernel.h"
#include "deform_attn/window.h"

namespace unihead {

struct DeformAttnParams {
  UNIHEAD_KEYWORDS(
    Tensor<4> value;              // (batch, pixels, heads, head size)
    Tensor<5> locations;          // (batch, queries, heads, samples, 2)
    Tensor<4> weights;            // (batch, queries, heads, samples)
    OptionalTensor<4> reference;  // (batch, queries, levels, 2 for a point or 4 for a box)

    // The level table: `levels`, unless the caller holds it on the device, in int64.
    Levels levels;
    OptionalTensor<2> shapes;  // (levels, 2)
    OptionalTensor<1> starts;  // (levels). Without it, the levels follow one another.
    PerLevel points;
  )

  struct Level {
    int height, width;
    int64_t start;
  };

  // Nobody has checked a table that is on the device. A level that does not fit in `value` comes
  // back with no pixels, so that its samples are zero and read nothing.
  UNIHEAD_INLINE Level level(int index) const {
    constexpr int64_t kMaxSide = 1 << 24, kMaxPixels = 1 << 30;
    int64_t height = 0, width = 0, start = 0;
    for (int earlier = starts ? index : 0; earlier <= index; ++earlier) {
      start += height * width;
      height = shapes ? *shapes.at<int64_t>(earlier, 0) : levels.height[earlier];
      width = shapes ? *shapes.at<int64_t>(earlier, 1) : levels.width[earlier];
      if (height < 0 || height > kMaxSide || width < 0 || width > kMaxSide) return {};
    }
    if (starts) start = *starts.at<int64_t>(index);
    const int64_t pixels = height * width;
    if (pixels == 0 || pixels > kMaxPixels || start < 0 || start > value.size[1] - pixels)
      return {};
    return {static_cast<int>(height), static_cast<int>(width), start};
  }
};

struct DeformAttnForwardParams : DeformAttnParams {
  UNIHEAD_KEYWORDS(
    Tensor<4> output;  // (batch, queries, heads, head size)
  )
};

// Each device adds where the value's gradient goes.
struct DeformAttnBackwardParams : DeformAttnParams {
  UNIHEAD_KEYWORDS(
    Tensor<4> grad_output;
    OptionalTensor<5> grad_locations;
    OptionalTensor<4> grad_weights;
  )
};

// Along one axis of a level that is `size` pixels long, a sample lies at
// `origin + scale · (its entry of locations)`, in pixels.
template <class Real>
struct Placement {
  Real origin, scale;

  UNIHEAD_INLINE static Placement absolute(int size) { return {Real(-0.5), Real(size)}; }

  UNIHEAD_INLINE static Placement around_point(int size, Real centre) {
    return {centre * size - Real(0.5), Real(1)};
  }

  UNIHEAD_INLINE static Placement around_box(int size, Real centre, Real side, int points) {
    return {centre * size - Real(0.5), side * size / (2 * points)};
  }

  UNIHEAD_INLINE static Placement in_window(int centre, int reach, Real offset_scale) {
    return {Real(centre) + Real(reach) * offset_scale, offset_scale};
  }

  UNIHEAD_INLINE Real position(Real entry) const { return origin + scale * entry; }
};

}  // namespace unihead
