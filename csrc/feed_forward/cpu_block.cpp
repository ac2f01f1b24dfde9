// A whole feed-forward block in float32: total + reduce(GELU(expand(norm(total)))), where total is
// input + branch. Tokens are contiguous (rows, streams, channels), and each stream has its weights.
//
// A thread takes 96 tokens through every step, 256 hidden channels at a time, so that nothing
// between two steps leaves its second-level cache. In the backward pass it also adds their share
// to weight gradients of its own, which Python sums.
#include "cpu/token_block.h"
#include "feed_forward/cpu_row.h"
#include "layer_norm/cpu_row.h"

namespace unihead::cpu {
namespace {

constexpr int64_t kHiddenBlock = 256;

struct Params {
  UNIHEAD_KEYWORDS(
    Tensor<3> expand, reduce;            // (streams, outputs, inputs), in any layout.
    Tensor<2> expand_bias, reduce_bias;  // (streams, outputs)
    double eps;
  )
};

struct ForwardParams : Params {
  UNIHEAD_KEYWORDS(
    Tensor<3> input, branch, output;
    // What is kept for the backward pass: all three, or none.
    OptionalTensor<3> normal;
    OptionalTensor<2> inverse_deviation;  // (rows, streams)
    OptionalTensor<3> expanded;           // (streams, rows, hidden), before the bias.
  )
};

struct BackwardParams : Params {
  UNIHEAD_KEYWORDS(
    Tensor<3> normal, expanded, grad_output;
    Tensor<2> inverse_deviation;
    OptionalTensor<3> grad_input;
    // A parameter's gradient has a first axis of parts.
    OptionalTensor<4> grad_expand, grad_reduce;
    Tensor<3> grad_expand_bias, grad_reduce_bias;
  )
};

// One stream's weights, packed for one direction: from channels to hidden channels, and back.
struct Weights {
  Weights(const Params& p, int64_t stream, bool backward, const Context& context)
      : stream(stream),
        hidden(p.expand.size[1]),
        channels(p.expand.size[2]),
        widen(channels, hidden),
        narrow(hidden, channels) {
    const auto matrix = [&](const Tensor<3>& weight) {
      return Strided<const float>{weight.at<float>(stream), weight.stride[1], weight.stride[2]};
    };
    widen.pack(backward ? matrix(p.reduce) : matrix(p.expand).transposed(), context);
    narrow.pack(backward ? matrix(p.expand) : matrix(p.reduce).transposed(), context);
  }

  // The stream's tokens, as rows.
  Strided<float> rows_of(const Tensor<3>& tokens) const {
    return {tokens.at<float>(0, stream), tokens.stride[0], 1};
  }

  const int64_t stream, hidden, channels;
  const Panels<float> widen, narrow;
};

class ForwardWorker {
 public:
  ForwardWorker(const ForwardParams& p, const Weights& weights)
      : p_(p), weights_(weights), normal_(weights.channels), hidden_(kHiddenBlock) {}

  void operator()(Range tokens) const {
    const int64_t stream = weights_.stream;
    const Range channels{0, weights_.channels};
    normalise(tokens);
    TokenBlock block(tokens, p_.input.size[0]);
    for (const auto* tensor : {&p_.input, &p_.branch, &p_.output}) {
      block.fetch_next(weights_.rows_of(*tensor), channels.size());
    }
    block.fetch_next(weights_.rows_of(p_.normal), channels.size());
    Range{0, weights_.hidden}.for_each_block(kHiddenBlock, [&](Range hidden) {
      Strided<float> expanded = hidden_.view();
      if (p_.expanded) {
        expanded = {p_.expanded.at<float>(stream, tokens.begin, hidden.begin), weights_.hidden, 1};
      }
      block.project(normal_, weights_.widen, channels, hidden, {expanded});
      const float* bias = p_.expand_bias.at<float>(stream, hidden.begin);
      for (int64_t row = 0; row < tokens.size(); ++row) {
        activate_row(hidden.size(), expanded.row(row), bias, hidden_.row(row));
      }
      block.project(hidden_, weights_.narrow, hidden, channels,
                    {.matrix = weights_.rows_of(p_.output).from(tokens.begin, 0),
                     .accumulate = true,
                     .bias = hidden.begin == 0 ? p_.reduce_bias.at<float>(stream) : nullptr});
    });
  }

 private:
  // Leaves the residual sum in the output, for the products to add to.
  void normalise(Range tokens) const {
    const int64_t stream = weights_.stream;
    const RowNorm<float> norm{weights_.channels, 0};
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      float* normal = normal_.row(token - tokens.begin);
      const float inverse =
          norm.forward(p_.input.at<float>(token, stream), p_.branch.at<float>(token, stream),
                       p_.output.at<float>(token, stream), normal, normal, p_.eps);
      if (!p_.normal) continue;
      *p_.inverse_deviation.at<float>(token, stream) = inverse;
      std::copy_n(normal, weights_.channels, p_.normal.at<float>(token, stream));
    }
  }

  const ForwardParams& p_;
  const Weights& weights_;
  const Rows<float> normal_, hidden_;
};

class BackwardWorker {
 public:
  BackwardWorker(const BackwardParams& p, const Weights& weights, int64_t part)
      : p_(p),
        weights_(weights),
        part_(part),
        grad_(weights.channels),
        normal_(weights.channels),
        grad_normal_(weights.channels),
        hidden_(kHiddenBlock),
        grad_hidden_(kHiddenBlock) {
    std::fill_n(p.grad_expand_bias.at<float>(part, weights.stream), weights.hidden, 0.f);
    std::fill_n(p.grad_reduce_bias.at<float>(part, weights.stream), weights.channels, 0.f);
  }

  void add(Range tokens, bool is_first) const {
    const int64_t stream = weights_.stream, count = tokens.size();
    TokenBlock block(tokens, p_.normal.size[0]);
    block.pack(weights_.rows_of(p_.grad_output), grad_);
    block.pack(weights_.rows_of(p_.normal), normal_);
    block.fetch_next(weights_.rows_of(p_.grad_input), weights_.channels);
    grad_.add_column_sums(count, weights_.channels, p_.grad_reduce_bias.at<float>(part_, stream));
    Range{0, weights_.hidden}.for_each_block(
        kHiddenBlock, [&](Range hidden) { go_through(block, tokens, hidden, !is_first); });

    const RowNorm<float> norm{weights_.channels, 0};
    for (int64_t row = 0; p_.grad_input && row < count; ++row) {
      norm.backward(normal_.row(row), *p_.inverse_deviation.at<float>(tokens.begin + row, stream),
                    grad_normal_.row(row), grad_.row(row),
                    p_.grad_input.at<float>(tokens.begin + row, stream));
    }
  }

 private:
  void go_through(TokenBlock& block, Range tokens, Range hidden, bool accumulate) const {
    const int64_t stream = weights_.stream;
    const Range channels{0, weights_.channels};
    const Strided<const float> expanded{p_.expanded.at<float>(stream, 0, hidden.begin),
                                        weights_.hidden, 1};
    block.fetch(expanded, hidden.size());
    block.project(grad_, weights_.widen, channels, hidden, {grad_hidden_.view()});

    float grad_bias[kHiddenBlock] = {};  // Short runs of additions round less.
    for (int64_t row = 0; row < tokens.size(); ++row) {
      activate_row_backward(hidden.size(), expanded.row(tokens.begin + row),
                            p_.expand_bias.at<float>(stream, hidden.begin), grad_hidden_.row(row),
                            hidden_.row(row), grad_hidden_.row(row), grad_bias);
    }
    float* bias_total = p_.grad_expand_bias.at<float>(part_, stream, hidden.begin);
    for (int64_t c = 0; c < hidden.size(); ++c) bias_total[c] += grad_bias[c];

    if (p_.grad_reduce) {
      float* total = p_.grad_reduce.at<float>(part_, stream, 0, hidden.begin);
      block.outer(grad_, channels.size(), hidden_, {0, hidden.size()},
                  {{total, weights_.hidden, 1}, accumulate});
    }
    if (p_.grad_expand) {
      float* total = p_.grad_expand.at<float>(part_, stream, hidden.begin);
      block.outer(grad_hidden_, hidden.size(), normal_, channels,
                  {{total, weights_.channels, 1}, accumulate});
    }
    if (p_.grad_input) {
      block.project(grad_hidden_, weights_.narrow, hidden, channels,
                    {.matrix = grad_normal_.view(), .accumulate = hidden.begin > 0});
    }
  }

  const BackwardParams& p_;
  const Weights& weights_;
  const int64_t part_;
  const Rows<float> grad_, normal_, grad_normal_, hidden_, grad_hidden_;
};

void forward(const ForwardParams& p, const Context& context) {
  for (int64_t stream = 0; stream < p.expand.size[0]; ++stream) {
    const Weights weights(p, stream, /*backward=*/false, context);
    parallel_token_blocks(context, p.input.size[0], [&] { return ForwardWorker(p, weights); });
  }
}

void backward(const BackwardParams& p, const Context& context) {
  const int64_t parts = p.grad_expand_bias.size[0];
  for (int64_t stream = 0; stream < p.expand.size[0]; ++stream) {
    const Weights weights(p, stream, /*backward=*/true, context);
    parallel_for(context, parts, [&](int64_t part) {
      const BackwardWorker worker(p, weights, part);
      const Range share = Range::share(part, parts, p.normal.size[0]);
      share.for_each_block(kBlockTokens,
                           [&](Range tokens) { worker.add(tokens, tokens.begin == share.begin); });
    });
  }
}

const Kernel kForward("feed_forward_block", forward);
const Kernel kBackward("feed_forward_block_backward", backward);

}  // namespace
}  // namespace unihead::cpu
