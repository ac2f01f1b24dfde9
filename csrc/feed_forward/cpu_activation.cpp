// The middle of a feed-forward layer, for the types whose products are PyTorch's.
//
// A task takes `part_rows` rows of contiguous (rows, channels) tensors. In the backward pass, it
// leaves its share of the bias's gradient in a row of its own.
#include "feed_forward/cpu_row.h"

namespace unihead::cpu {
namespace {

struct Params {
  Tensor<2> input, hidden;
  Tensor<1> bias;
  Tensor<2> grad_hidden, grad_input;  // Null in the forward pass.
  Tensor<2> bias_sums;                // (tasks, channels)
  int64_t part_rows;

  static Params read(const Arguments& arguments) {
    return {.input = arguments["input"],
            .hidden = arguments["hidden"],
            .bias = arguments["bias"],
            .grad_hidden = arguments["grad_hidden"],
            .grad_input = arguments["grad_input"],
            .bias_sums = arguments["bias_sums"],
            .part_rows = arguments["part_rows"]};
  }
};

template <class S, bool Backward>
void activate_part(const Params& params, int64_t part) {
  using T = Real<S>;
  const auto [rows, channels] = params.input.size;
  const T* bias = params.bias.at<T>();
  T* sums = params.bias_sums.at<T>(part);
  if (Backward) std::fill_n(sums, channels, T{});

  const int64_t first = part * params.part_rows;
  for (int64_t row = first; row < std::min(rows, first + params.part_rows); ++row) {
    const S* input = params.input.at<S>(row);
    S* hidden = params.hidden.at<S>(row);
    if constexpr (Backward) {
      activate_row_backward(channels, input, bias, params.grad_hidden.at<S>(row), hidden,
                            params.grad_input.at<S>(row), sums);
    } else {
      activate_row(channels, input, bias, hidden);
    }
  }
}

template <bool Backward>
void run(const Params& params, const Context& context) {
  with_storage_type(params.input.dtype, [&]<class S>(S) {
    parallel_for(context, ceil_div(params.input.size[0], params.part_rows),
                 [&](int64_t part) { activate_part<S, Backward>(params, part); });
  });
}

const Kernel kForward("feed_forward_activate", run<false>);
const Kernel kBackward("feed_forward_activate_backward", run<true>);

}  // namespace
}  // namespace unihead::cpu
