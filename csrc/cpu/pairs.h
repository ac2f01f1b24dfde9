// Operands for AVX512-BF16, which multiplies two pairs of bfloat16 and adds both to a float.
//
// A pair takes a float's place. Any two steps along the depth can be one, so step k joins step
// k + depth / 2, which needs no shuffle and can be done in place.
#pragma once

#include "cpu/copy.h"
#include "cpu/storage.h"

namespace unihead::cpu {

inline int64_t paired_depth(int64_t depth) { return ceil_div(depth, 2); }

// The first `second_count` of the `count` numbers have a partner. Doubles are never paired.
template <class T>
void pair_up(const T* first, const T* second, int64_t count, int64_t second_count, T* pairs) {
  if constexpr (std::is_same_v<T, float>) {
    const auto bits = [](Vec<float> x) {
      return std::bit_cast<Vec<uint32_t>>(rounded<Bfloat16>(x));
    };
    for_each_vector<float>(count, [=](int64_t at, auto lanes) {
      const int partners = std::clamp<int64_t>(second_count - at, 0, lanes);
      const auto both = bits(load(first + at, lanes)) >> 16 | bits(load(second + at, partners));
      store(pairs + at, std::bit_cast<Vec<float>>(both), lanes);
    });
  }
}

// For a matrix with contiguous rows, whose depth runs along them.
template <class T>
void pair_columns(int64_t rows, int64_t depth, Strided<T> matrix) {
  const int64_t half = paired_depth(depth);
  for (int64_t row = 0; row < rows; ++row) {
    pair_up(matrix.row(row), matrix.row(row) + half, half, depth - half, matrix.row(row));
  }
}

// For one whose depth runs down them.
template <class T>
void pair_rows(int64_t depth, int64_t columns, Strided<T> from, Strided<T> to) {
  const int64_t half = paired_depth(depth);
  for (int64_t row = 0; row < half; ++row) {
    const int64_t partners = row + half < depth ? columns : 0;
    pair_up(from.row(row), from.row(row + half), columns, partners, to.row(row));
  }
}

}  // namespace unihead::cpu
