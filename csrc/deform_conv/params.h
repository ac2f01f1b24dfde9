// The arguments of modulated deformable convolution, on every device.
//
// Maps are tokens: (batch, pixels of all levels, channels). With G offset groups and K taps,
// `offset` has the channels (G, K, dy or dx), and `mask` (G, K). The launch code of each device
// arranges `weight` and `grad_weight` as its kernels want them.
#pragma once

#include "common/bilinear.h"
#include "common/kernel.h"

namespace unihead {

// What to sample, which every kernel needs.
struct DeformConvParams {
  UNIHEAD_KEYWORDS(
    Tensor<3> input, offset;
    OptionalTensor<3> mask;
    Levels input_levels, output_levels;
    int kernel_h, kernel_w, stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w;
    int groups, offset_groups;
  )

  UNIHEAD_INLINE int taps() const { return kernel_h * kernel_w; }

  // Where a tap of an output pixel lies in the input, before its offset. Int may be a vector.
  template <class Int>
  UNIHEAD_INLINE Int tap_y(Int row, int tap) const {
    return row * stride_h + (tap / kernel_w * dilation_h - padding_h);
  }
  template <class Int>
  UNIHEAD_INLINE Int tap_x(Int column, int tap) const {
    return column * stride_w + (tap % kernel_w * dilation_w - padding_w);
  }

  // What the output pixel (row, column) of a level samples for one tap.
  template <class Real>
  UNIHEAD_INLINE Bilinear<Real> sample(int level, int row, int column, int tap, Real dy,
                                       Real dx) const {
    return {tap_y(row, tap) + dy, tap_x(column, tap) + dx, input_levels.height[level],
            input_levels.width[level]};
  }
};

struct DeformConvForwardParams : DeformConvParams {
  UNIHEAD_KEYWORDS(
    Tensor<4> weight;
    OptionalTensor<1> bias;
    Tensor<3> output;
  )
};

}  // namespace unihead
