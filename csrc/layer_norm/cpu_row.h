// LayerNorm of one row, without scale or shift. The row comes from memory once, and stays in the
// first-level cache for its other passes.
#pragma once

#include "cpu/storage.h"

namespace unihead::cpu {

template <class S, class T = Real<S>>
struct RowNorm {
  int64_t channels;
  T centre;  // The mean of a normal row. Its variance is one.

  // Normalises input + branch, and returns its inverse deviation. `branch` and `total` may be null.
  // `values` is room for one row.
  T forward(const S* input, const S* branch, S* total, S* normal, T* values, T eps) const {
    Vec<T> sum{};
    for_each_vector<T>(channels, [&](int64_t c, auto lanes) {
      Vec<T> x = load(input + c, lanes);
      if (branch) x += load(branch + c, lanes);
      if (total) store(total + c, x, lanes);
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

    const T inverse = 1 / std::sqrt(reduce_sum(squares) / channels + eps);
    for_each_vector<T>(channels, [&, centre = centre](int64_t c, auto lanes) {
      store(normal + c, load(values + c, lanes) * inverse + centre, lanes);
    });
    return inverse;
  }

  // `grad_total` may be null.
  void backward(const S* normal, T inverse_deviation, const S* grad_normal, const S* grad_total,
                S* grad_input) const {
    Vec<T> sum{}, products{};
    for_each_vector<T>(channels, [&](int64_t c, auto lanes) {
      const Vec<T> grad = load(grad_normal + c, lanes);
      sum += grad;
      products += grad * (load(normal + c, lanes) - centre);
    });

    const T mean = reduce_sum(sum) / channels, along = reduce_sum(products) / channels;
    for_each_vector<T>(channels, [&, centre = centre](int64_t c, auto lanes) {
      const Vec<T> direction = load(normal + c, lanes) - centre;
      Vec<T> grad = (load(grad_normal + c, lanes) - mean - along * direction) * inverse_deviation;
      if (grad_total) grad += load(grad_total + c, lanes);
      store(grad_input + c, grad, lanes);
    });
  }
};

}  // namespace unihead::cpu
