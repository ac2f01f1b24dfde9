// One thread's copy of a matrix between any two layouts.
#pragma once

#include <cstdint>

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

// Vectorised if each side has a contiguous axis, whether or not it is the same one.
template <class T>
void copy_matrix(int64_t rows, int64_t columns, Strided<const T> from, Strided<T> to);

}  // namespace unihead::cpu
