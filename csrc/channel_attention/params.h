// The arguments of channel attention's kernels on the CPU. Tokens are
// (batch, tokens, heads, channels), with contiguous channels.
#pragma once

#include "common/kernel.h"

namespace unihead {

// grams[i, j] = Σₙ a[n, i] · b[n, j], over each level's tokens.
struct GramParams {
  UNIHEAD_KEYWORDS(
    Tensor<4> a, b;
    // (batch, levels, heads, a's channels, b's channels), contiguous. If it has two more rows, they
    // receive each channel's sum of squares: a's, and then b's.
    Tensor<5> grams;
    Levels sizes;
  )
};

// weights[i, :] = softmax(temperature · grams[i, :] / the norms of channels i and j)
struct SoftmaxParams {
  UNIHEAD_KEYWORDS(
    Tensor<5> statistics, weights;  // As `grams` above, and without its two more rows.
    Tensor<1> temperature;
    double norm_floor;
  )
};

struct SoftmaxBackwardParams : SoftmaxParams {
  UNIHEAD_KEYWORDS(
    Tensor<5> grads;  // Arrives as the weights' gradient, and leaves as the Gram matrix's.
    // (batch, levels, heads, 2, channels): through its norm, each channel of q and of k is pulled
    // along itself, by this factor.
    Tensor<5> pulls;
    Tensor<3> grad_temperature;  // Each matrix's share.
  )
};

// out[n, i] = Σⱼ matrices[i, j] · x[n, j] + factors[i] · other[n, i]
struct ApplyParams {
  UNIHEAD_KEYWORDS(
    Tensor<4> x;
    Tensor<5> matrices;  // (batch, levels, heads, out's channels, x's channels), in any layout.
    OptionalTensor<4> other;
    OptionalTensor<4> factors;  // (batch, levels, heads, out's channels), with `other`.
    Tensor<4> out;
    Levels sizes;
  )
};

}  // namespace unihead
