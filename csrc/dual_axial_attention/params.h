// The arguments of dual-axial attention's CPU kernels. Every tensor's last axis is contiguous.
#pragma once

#include "common/kernel.h"

namespace unihead {

struct DualAxialParams {
  Tensor<5> q, k;       // (batch, tokens, 2, heads, head size). Axis 0 is columns, and 1 is rows.
  Tensor<4> v;          // (batch, tokens, heads, head size)
  Tensor<3> cab_taps;   // (2, 9, heads · head size), or null.
  Tensor<2> cab_bias;   // (2, heads · head size), or null.
  Tensor<5> out;        // As q.
  Tensor<4> logsumexp;  // (batch, tokens, 2, heads), of the scores in base 2.
  // Of the backward pass. A gradient that is not wanted is null.
  Tensor<5> grad_out, grad_q, grad_k;
  Tensor<4> grad_v;
  // (batch, runs, 2, 10, heads · head size): what each run of an image's tokens adds to the
  // gradients of the nine taps and the bias.
  Tensor<5> cab_shares;

  Levels levels;
  double scale;
  int64_t stripe;

  int64_t batch() const { return v.size[0]; }
  int64_t tokens() const { return v.size[1]; }
  int64_t heads() const { return v.size[2]; }
  int64_t head_size() const { return v.size[3]; }

  static DualAxialParams read(const Arguments& arguments) {
    return {.q = arguments["q"],
            .k = arguments["k"],
            .v = arguments["v"],
            .cab_taps = arguments["cab_taps"],
            .cab_bias = arguments["cab_bias"],
            .out = arguments["out"],
            .logsumexp = arguments["logsumexp"],
            .grad_out = arguments["grad_out"],
            .grad_q = arguments["grad_q"],
            .grad_k = arguments["grad_k"],
            .grad_v = arguments["grad_v"],
            .cab_shares = arguments["cab_shares"],
            .levels = arguments["sizes"],
            .scale = arguments["scale"],
            .stripe = arguments["stripe"]};
  }
};

}  // namespace unihead
