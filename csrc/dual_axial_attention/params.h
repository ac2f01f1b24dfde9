// The arguments of dual-axial attention's CPU kernels. Every tensor's last axis is contiguous.
#pragma once

#include "common/kernel.h"

namespace unihead {

struct DualAxialParams {
  UNIHEAD_KEYWORDS(
    Tensor<5> q, k;  // (batch, tokens, 2, heads, head size). Axis 0 is columns, and 1 is rows.
    Tensor<4> v;     // (batch, tokens, heads, head size)
    Levels sizes;
    double scale;
    int64_t stripe;
  )

  int64_t batch() const { return v.size[0]; }
  int64_t tokens() const { return v.size[1]; }
  int64_t heads() const { return v.size[2]; }
  int64_t head_size() const { return v.size[3]; }
};

struct AttentionForwardParams : DualAxialParams {
  UNIHEAD_KEYWORDS(
    Tensor<5> out;        // As q.
    Tensor<4> logsumexp;  // (batch, tokens, 2, heads), of the scores in base 2.
  )
};

struct AttentionBackwardParams : DualAxialParams {
  UNIHEAD_KEYWORDS(
    Tensor<4> logsumexp;
    Tensor<5> grad_out;
    OptionalTensor<5> grad_q, grad_k;
    OptionalTensor<4> grad_v;
  )
};

struct CabForwardParams : DualAxialParams {
  UNIHEAD_KEYWORDS(
    Tensor<3> cab_taps;          // (2, 9, heads · head size), contiguous
    OptionalTensor<2> cab_bias;  // (2, heads · head size)
    Tensor<5> out;
    int64_t runs;  // Into how many tasks an image's tokens are cut.
  )
};

struct CabBackwardParams : DualAxialParams {
  UNIHEAD_KEYWORDS(
    Tensor<3> cab_taps;
    Tensor<5> grad_out;
    OptionalTensor<4> grad_v;
    // (batch, runs, 2, 10, heads · head size): what each run of an image's tokens adds to the
    // gradients of the nine taps and the bias.
    OptionalTensor<5> cab_shares;
    int64_t runs;
  )
};

}  // namespace unihead
