// A residual sum and its LayerNorm, without scale or shift.
//
// A task takes kRows rows of contiguous (rows, channels) tensors. A row comes from memory once,
// and stays in the first-level cache for its other passes.
#include "cpu/storage.h"

namespace unihead::cpu {
namespace {

constexpr int64_t kRows = 64;

struct ForwardParams {
  Tensor<2> input, branch, total;  // The last two may be null.
  Tensor<2> normal;                // Has a mean of `centre`, and a variance of one.
  Tensor<1> inverse_deviation;
  double centre, eps;

  static ForwardParams read(const Arguments& arguments) {
    return {.input = arguments["input"],
            .branch = arguments["branch"],
            .total = arguments["total"],
            .normal = arguments["normal"],
            .inverse_deviation = arguments["inverse_deviation"],
            .centre = arguments["centre"],
            .eps = arguments["eps"]};
  }
};

struct BackwardParams {
  Tensor<2> normal;
  Tensor<1> inverse_deviation;
  Tensor<2> grad_total, grad_normal, grad_input;  // The first may be null.
  double centre;

  static BackwardParams read(const Arguments& arguments) {
    return {.normal = arguments["normal"],
            .inverse_deviation = arguments["inverse_deviation"],
            .grad_total = arguments["grad_total"],
            .grad_normal = arguments["grad_normal"],
            .grad_input = arguments["grad_input"],
            .centre = arguments["centre"]};
  }
};

// `values` is room for one row.
template <class S, class T>
void run_row(const ForwardParams& params, int64_t row, T* values) {
  const int64_t channels = params.normal.size[1];
  const S *input = params.input.at<S>(row), *branch = params.branch.at<S>(row);
  S *total = params.total.at<S>(row), *normal = params.normal.at<S>(row);

  Vec<T> sum{};
  for_each_vector<T>(channels, [&](int64_t c, auto lanes) {
    Vec<T> x = load(input + c, lanes);
    if (branch) store(total + c, x += load(branch + c, lanes), lanes);
    store(values + c, x, lanes);
    sum += x;
  });

  const T mean = reduce_sum(sum) / channels;
  Vec<T> squares{};
  for_each_vector<T>(channels, [&](int64_t c, auto lanes) {
    store(values + c, load(values + c, lanes) - mean, lanes);
    const Vec<T> deviation = load(values + c, lanes);  // Reloading zeroes the spare lanes.
    squares += deviation * deviation;
  });

  const T inverse = 1 / std::sqrt(reduce_sum(squares) / channels + T(params.eps));
  const T centre = params.centre;
  *params.inverse_deviation.at<T>(row) = inverse;
  for_each_vector<T>(channels, [&](int64_t c, auto lanes) {
    store(normal + c, load(values + c, lanes) * inverse + centre, lanes);
  });
}

template <class S, class T>
void run_row(const BackwardParams& params, int64_t row, T*) {
  const int64_t channels = params.normal.size[1];
  const S* normal = params.normal.at<S>(row);
  const S* grad_normal = params.grad_normal.at<S>(row);
  const S* grad_total = params.grad_total.at<S>(row);
  S* grad_input = params.grad_input.at<S>(row);
  const T centre = params.centre;

  Vec<T> sum{}, products{};
  for_each_vector<T>(channels, [&](int64_t c, auto lanes) {
    const Vec<T> grad = load(grad_normal + c, lanes);
    sum += grad;
    products += grad * (load(normal + c, lanes) - centre);
  });

  const T mean = reduce_sum(sum) / channels, along = reduce_sum(products) / channels;
  const T inverse = *params.inverse_deviation.at<T>(row);
  for_each_vector<T>(channels, [&](int64_t c, auto lanes) {
    const Vec<T> direction = load(normal + c, lanes) - centre;
    Vec<T> grad = (load(grad_normal + c, lanes) - mean - along * direction) * inverse;
    if (grad_total) grad += load(grad_total + c, lanes);
    store(grad_input + c, grad, lanes);
  });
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
