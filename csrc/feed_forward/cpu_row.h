// The middle of a feed-forward layer on one row: hidden = GELU(input + bias). An output may be the
// memory of the input that it replaces.
#pragma once

#include "cpu/gelu.h"
#include "cpu/storage.h"

namespace unihead::cpu {

template <class S, class T>
void activate_row(int64_t channels, const S* input, const T* bias, S* hidden) {
  for_each_vector<T>(channels, [=](int64_t c, auto lanes) {
    store(hidden + c, gelu(load(input + c, lanes) + load(bias + c, lanes)).value, lanes);
  });
}

// Gives `hidden` again, so that it need not be kept, and adds to the bias's gradient.
template <class S, class T>
void activate_row_backward(int64_t channels, const S* input, const T* bias, const S* grad_hidden,
                           S* hidden, S* grad_input, T* grad_bias) {
  for_each_vector<T>(channels, [=](int64_t c, auto lanes) {
    const auto [value, slope] = gelu(load(input + c, lanes) + load(bias + c, lanes));
    const Vec<T> grad = load(grad_hidden + c, lanes) * slope;
    store(hidden + c, value, lanes);
    store(grad_input + c, grad, lanes);
    add_to(grad_bias + c, grad, lanes);
  });
}

}  // namespace unihead::cpu
