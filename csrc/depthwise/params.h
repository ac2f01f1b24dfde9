// The arguments of one link of a depthwise chain. unihead_ops/ops/depthwise/launch.py says how the
// kernels follow one another. Every tensor is contiguous.
#pragma once

#include "common/kernel.h"

namespace unihead {

struct DepthwiseParams {
  Tensor<3> input, output;  // (images, tokens, channels)
  Tensor<2> weight;         // (1 or 9 taps, channels)
  Tensor<1> bias;
  // Moments are (2, levels, channels): the means, and the inverse deviations.
  Tensor<3> moments;       // Of the input, or null.
  Tensor<1> scale, shift;  // Applied after `moments`, or null.
  Tensor<3> output_moments;
  Tensor<2> pivots;  // (levels, channels): values near the means, from which the sums are taken.
  Tensor<5> sums;    // (levels, images, parts, kinds of sum, channels)
  // Of the backward pass. `grad_conv` is the gradient before the GELU.
  Tensor<3> grad_output, grad_output_moments, grad_conv, grad_input;
  Levels sizes;
  int parts;  // Into how many tasks one image's level is cut.
  bool gelu;

  static DepthwiseParams read(const Arguments& arguments) {
    return {.input = arguments["input"],
            .output = arguments["output"],
            .weight = arguments["weight"],
            .bias = arguments["bias"],
            .moments = arguments["moments"],
            .scale = arguments["scale"],
            .shift = arguments["shift"],
            .output_moments = arguments["output_moments"],
            .pivots = arguments["pivots"],
            .sums = arguments["sums"],
            .grad_output = arguments["grad_output"],
            .grad_output_moments = arguments["grad_output_moments"],
            .grad_conv = arguments["grad_conv"],
            .grad_input = arguments["grad_input"],
            .sizes = arguments["sizes"],
            .parts = arguments["parts"],
            .gelu = arguments["gelu"]};
  }
};

struct MomentsParams {
  Tensor<3> sums;                  // (levels, 2, channels): of output - pivot, and of its square.
  Tensor<2> pivots;                // (levels, channels)
  Tensor<2> running, new_running;  // (2, channels): BatchNorm's mean and variance.
  Tensor<3> moments;
  Levels sizes;
  int64_t images;
  double momentum, eps;

  static MomentsParams read(const Arguments& arguments) {
    return {.sums = arguments["sums"],
            .pivots = arguments["pivots"],
            .running = arguments["running"],
            .new_running = arguments["new_running"],
            .moments = arguments["moments"],
            .sizes = arguments["sizes"],
            .images = arguments["images"],
            .momentum = arguments["momentum"],
            .eps = arguments["eps"]};
  }
};

}  // namespace unihead
