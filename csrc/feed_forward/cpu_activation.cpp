// The middle of a feed-forward layer, for the types whose products are PyTorch's.
//
// A task takes `part_rows` rows of contiguous (rows, channels) tensors. In the backward pass, it
// leaves its share of the bias's gradient in a row of its own.
#include "cpu/range.h"
#include "feed_forward/cpu_row.h"

namespace unihead::cpu {
namespace {

struct Params {
  UNIHEAD_KEYWORDS(
    Tensor<2> input, hidden;
    Tensor<1> bias;
    int64_t part_rows;
  )
};

struct BackwardParams : Params {
  UNIHEAD_KEYWORDS(
    Tensor<2> grad_hidden, grad_input;
    Tensor<2> bias_sums;  // (tasks, channels)
  )
};

template <class S>
void run_part(const Params& p, int64_t, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    activate_row(p.input.size[1], p.input.at<S>(row), p.bias.at<Real<S>>(), p.hidden.at<S>(row));
  }
}

template <class S>
void run_part(const BackwardParams& p, int64_t part, Range rows) {
  using T = Real<S>;
  T* sums = p.bias_sums.at<T>(part);
  std::fill_n(sums, p.input.size[1], T{});
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    activate_row_backward(p.input.size[1], p.input.at<S>(row), p.bias.at<T>(),
                          p.grad_hidden.at<S>(row), p.hidden.at<S>(row), p.grad_input.at<S>(row),
                          sums);
  }
}

template <class PassParams>
void run(const PassParams& p, const Context& context) {
  const int64_t rows = p.input.size[0];
  with_storage_type(p.input.dtype, [&]<class S>(S) {
    parallel_for(context, ceil_div(rows, p.part_rows), [&](int64_t part) {
      run_part<S>(p, part, Range::block(part, p.part_rows, rows));
    });
  });
}

const Kernel kForward("feed_forward_activate", run<Params>);
const Kernel kBackward("feed_forward_activate_backward", run<BackwardParams>);

}  // namespace
}  // namespace unihead::cpu
