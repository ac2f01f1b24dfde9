// The arguments of modulated deformable convolution, on every device.
//
// Maps are tokens: (batch, pixels of all levels, channels). With G offset groups and K taps,
// `offset` has the channels (G, K, dy or dx), and `mask` (G, K). The launch code of each device
// arranges `weight` and `grad_weight` as its kernels want them.
#pragma once

#include "common/bilinear.h"
#include "common/kernel.h"

namespace unihead {

struct DeformConvParams {
  Tensor<3> input, offset, mask;
  Tensor<4> weight;
  Tensor<1> bias;
  Tensor<3> output;
  // Of the backward pass. A gradient that is not wanted is null.
  Tensor<3> grad_output, grad_input, grad_offset, grad_mask;
  Tensor<4> grad_weight;

  Levels input_levels, output_levels;
  int kernel_h, kernel_w, stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w;
  int groups, offset_groups;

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

  static DeformConvParams read(const Arguments& arguments) {
    return {.input = arguments["input"],
            .offset = arguments["offset"],
            .mask = arguments["mask"],
            .weight = arguments["weight"],
            .bias = arguments["bias"],
            .output = arguments["output"],
            .grad_output = arguments["grad_output"],
            .grad_input = arguments["grad_input"],
            .grad_offset = arguments["grad_offset"],
            .grad_mask = arguments["grad_mask"],
            .grad_weight = arguments["grad_weight"],
            .input_levels = arguments["input_levels"],
            .output_levels = arguments["output_levels"],
            .kernel_h = arguments["kernel_h"],
            .kernel_w = arguments["kernel_w"],
            .stride_h = arguments["stride_h"],
            .stride_w = arguments["stride_w"],
            .padding_h = arguments["padding_h"],
            .padding_w = arguments["padding_w"],
            .dilation_h = arguments["dilation_h"],
            .dilation_w = arguments["dilation_w"],
            .groups = arguments["groups"],
            .offset_groups = arguments["offset_groups"]};
  }
};

}  // namespace unihead
