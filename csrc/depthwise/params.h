// The arguments of one link of a depthwise chain. unihead_ops/ops/depthwise/launch.py says how the
// kernels follow one another. Every tensor is contiguous.
#pragma once

#include "common/kernel.h"

namespace unihead {

// Moments are (2, levels, channels): the means, and the inverse deviations.
// Sums are (levels, images, parts, kinds of sum, channels).
struct DepthwiseParams {
  UNIHEAD_KEYWORDS(
    Tensor<3> input;   // (images, tokens, channels)
    Tensor<2> weight;  // (1 or 9 taps, channels)
    Tensor<1> bias;
    OptionalTensor<3> moments;       // Of the input.
    OptionalTensor<1> scale, shift;  // Applied after `moments`.
    Levels sizes;
    int parts;  // Into how many tasks one image's level is cut.
    bool gelu;
  )
};

struct DepthwiseForwardParams : DepthwiseParams {
  UNIHEAD_KEYWORDS(
    Tensor<3> output;
    OptionalTensor<5> sums;
    OptionalTensor<2> pivots;  // (levels, channels): values near the means, from which sums start.
  )
};

struct ActivationBackwardParams : DepthwiseParams {
  UNIHEAD_KEYWORDS(
    OptionalTensor<3> output_moments, grad_output_moments;
    Tensor<3> grad_output;
    Tensor<3> grad_conv;  // The gradient before the GELU.
  )
};

struct DepthwiseBackwardParams : DepthwiseParams {
  UNIHEAD_KEYWORDS(
    Tensor<3> grad_conv, grad_input;
    Tensor<5> sums;
  )
};

struct MomentsParams {
  UNIHEAD_KEYWORDS(
    Tensor<3> sums;                  // (levels, 2, channels): of output - pivot, and of its square.
    Tensor<2> pivots;                // (levels, channels)
    Tensor<2> running, new_running;  // (2, channels): BatchNorm's mean and variance.
    Tensor<3> moments;
    Levels sizes;
    int64_t images;
    double momentum, eps;
  )
};

}  // namespace unihead
