// A residual sum and its LayerNorm, without scale or shift.
//
// A task takes kRows rows of contiguous (rows, channels) tensors.
#include "layer_norm/cpu_row.h"

namespace unihead::cpu {
namespace {

constexpr int64_t kRows = 64;

struct ForwardParams {
  UNIHEAD_KEYWORDS(
    Tensor<2> input;
    OptionalTensor<2> branch, total;
    Tensor<2> normal;  // Has a mean of `centre`, and a variance of one.
    Tensor<1> inverse_deviation;
    double centre, eps;
  )
};

struct BackwardParams {
  UNIHEAD_KEYWORDS(
    Tensor<2> normal;
    Tensor<1> inverse_deviation;
    OptionalTensor<2> grad_total;
    Tensor<2> grad_normal, grad_input;
    double centre;
  )
};

// `values` is room for one row.
template <class S, class T>
void run_row(const ForwardParams& p, int64_t row, T* values) {
  *p.inverse_deviation.at<T>(row) = RowNorm<S>{p.normal.size[1], T(p.centre)}.forward(
      p.input.at<S>(row), p.branch.at<S>(row), p.total.at<S>(row), p.normal.at<S>(row), values,
      p.eps);
}

template <class S, class T>
void run_row(const BackwardParams& p, int64_t row, T*) {
  RowNorm<S>{p.normal.size[1], T(p.centre)}.backward(
      p.normal.at<S>(row), *p.inverse_deviation.at<T>(row), p.grad_normal.at<S>(row),
      p.grad_total.at<S>(row), p.grad_input.at<S>(row));
}

template <class Params>
void run(const Params& params, const Context& context) {
  const int64_t rows = params.normal.size[0];
  with_storage_type(params.normal.dtype, [&]<class S>(S) {
    parallel_for(context, ceil_div(rows, kRows), [&](int64_t task) {
      const Scratch<Real<S>> values(params.normal.size[1]);
      for (int64_t row = task * kRows; row < std::min(rows, (task + 1) * kRows); ++row) {
        run_row<S>(params, row, values.data());
      }
    });
  });
}

const Kernel kForward("layer_norm_forward", run<ForwardParams>);
const Kernel kBackward("layer_norm_backward", run<BackwardParams>);

}  // namespace
}  // namespace unihead::cpu
