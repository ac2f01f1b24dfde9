// The arguments of channel attention's kernels on the CPU. Tokens are
// (batch, tokens, heads, channels), with contiguous channels.
#pragma once

#include "common/kernel.h"

namespace unihead {

// grams[i, j] = Σₙ a[n, i] · b[n, j], over each level's tokens.
struct GramParams {
  Tensor<4> a, b;
  // (batch, levels, heads, a's channels, b's channels), contiguous. If it has two more rows, they
  // receive each channel's sum of squares: a's, and then b's.
  Tensor<5> grams;
  Levels levels;

  static GramParams read(const Arguments& arguments) {
    return {.a = arguments["a"],
            .b = arguments["b"],
            .grams = arguments["grams"],
            .levels = arguments["sizes"]};
  }
};

// weights[i, :] = softmax(temperature · grams[i, :] / the norms of channels i and j)
struct SoftmaxParams {
  Tensor<5> statistics, weights;  // As `grams` above, and without its two more rows.
  Tensor<1> temperature;
  double norm_floor;
  // Of the backward pass, which turns `grads` from the weights' gradient into the Gram matrix's.
  Tensor<5> grads;
  // (batch, levels, heads, 2, channels): through its norm, each channel of q and of k is pulled
  // along itself, by this factor.
  Tensor<5> pulls;
  Tensor<3> grad_temperature;  // Each matrix's share.

  static SoftmaxParams read(const Arguments& arguments) {
    return {.statistics = arguments["statistics"],
            .weights = arguments["weights"],
            .temperature = arguments["temperature"],
            .norm_floor = arguments["norm_floor"],
            .grads = arguments["grads"],
            .pulls = arguments["pulls"],
            .grad_temperature = arguments["grad_temperature"]};
  }
};

// out[n, i] = Σⱼ matrices[i, j] · x[n, j] + factors[i] · other[n, i]
struct ApplyParams {
  Tensor<4> x;
  Tensor<5> matrices;  // (batch, levels, heads, out's channels, x's channels), in any layout.
  Tensor<4> other;     // Or null.
  Tensor<4> factors;   // (batch, levels, heads, out's channels), or null.
  Tensor<4> out;
  Levels levels;

  static ApplyParams read(const Arguments& arguments) {
    return {.x = arguments["x"],
            .matrices = arguments["matrices"],
            .other = arguments["other"],
            .factors = arguments["factors"],
            .out = arguments["out"],
            .levels = arguments["sizes"]};
  }
};

}  // namespace unihead
