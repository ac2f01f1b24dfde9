// One thread's copy of a matrix between any two layouts.
#pragma once

#include <cstdint>

#include "common/tensor.h"
#include "cpu/range.h"

namespace unihead::cpu {

template <class T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride;

  T* row(int64_t index) const { return data + index * row_stride; }
  Strided transposed() const { return {data, column_stride, row_stride}; }
  // The corner of the matrix that starts at this element.
  Strided from(int64_t first_row, int64_t first_column) const {
    return {row(first_row) + first_column * column_stride, row_stride, column_stride};
  }
  operator Strided<const T>() const { return {data, row_stride, column_stride}; }
};

// Vectorised if each side has a contiguous axis, whether or not it is the same one. One side may be
// Bfloat16 if the other is float.
template <class From, class To = From>
void copy_matrix(int64_t rows, int64_t columns, Strided<const From> from, Strided<To> to);

// Some tokens and channels of one image of a (batch, tokens, channels) tensor, which holds either T
// or bfloat16.
struct TokenWindow {
  const Tensor<3>& tensor;
  int64_t image;
  Range tokens, channels;

  template <class T>
  void read(Strided<T> to) const;
  template <class T>
  void write(Strided<const T> from) const;
  // Starts to bring it into the cache. It need not lie within the tensor.
  void prefetch() const;
};

}  // namespace unihead::cpu
