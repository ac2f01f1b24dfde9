// Operands of a matrix product, copied into the layouts that a cache likes. In a tensor, rows often
// lie a power of two apart, and then compete for a few cache sets.
#pragma once

#include "cpu/copy.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "cpu/range.h"

namespace unihead::cpu {

inline constexpr int64_t kBlockTokens = 16 * kTileRows;

// A packed block of tokens, with one cache line of padding after each.
template <class T>
struct Rows {
  explicit Rows(int64_t channels)
      : channels(channels),
        stride(round_up(channels, kLine) + kLine),
        numbers(kBlockTokens * stride) {}

  Strided<T> view() const { return {numbers.data(), stride, 1}; }
  T* row(int64_t token) const { return view().row(token); }

  void pack(const T* from, int64_t from_stride, int64_t tokens) const {
    copy_matrix<T>(tokens, channels, {from, from_stride, 1}, view());
  }

  void add_column_sums(int64_t tokens, int64_t columns, T* sums) const {
    for_each_vector<T>(columns, [&](int64_t column, auto lanes) {
      Vec<T> sum{};
      for (int64_t token = 0; token < tokens; ++token) sum += load(row(token) + column, lanes);
      add_to(sums + column, sum, lanes);
    });
  }

  static constexpr int64_t kLine = 64 / sizeof(T);
  int64_t channels, stride;
  Scratch<T> numbers;
};

// A packed matrix of up to `depth` rows, as one contiguous panel after another.
template <class T>
struct Panels {
  Panels(int64_t depth, int64_t columns)
      : depth(depth), columns(columns), numbers(depth * round_up(columns, kWidth)) {}

  // Calls body(first column, width, panel).
  template <class Body>
  void for_each(Body body) const {
    for (int64_t column = 0; column < columns; column += kWidth) {
      body(column, std::min(kWidth, columns - column), panel(column));
    }
  }

  T* panel(int64_t first_column) const { return &numbers[first_column * depth]; }

  void pack(Strided<const T> from, int64_t rows) const {
    for (int64_t column = 0; column < columns; column += kWidth) pack_panel(from, rows, column);
  }

  // The whole depth, on all threads.
  void pack(Strided<const T> from, const Context& context) const {
    parallel_for(context, ceil_div(columns, kWidth),
                 [&](int64_t index) { pack_panel(from, depth, index * kWidth); });
  }

  static constexpr int64_t kWidth = kTileColumns<T>;
  int64_t depth, columns;
  Scratch<T> numbers;

 private:
  void pack_panel(Strided<const T> from, int64_t rows, int64_t column) const {
    copy_matrix<T>(rows, std::min(kWidth, columns - column), from.from(0, column),
                   {panel(column), kWidth, 1});
  }
};

}  // namespace unihead::cpu
