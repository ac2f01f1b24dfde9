// Operands of a matrix product, copied into the layouts that a cache likes. In a tensor, rows often
// lie a power of two apart, and then compete for a few cache sets.
#pragma once

#include "cpu/copy.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "cpu/range.h"

namespace unihead::cpu {

inline constexpr int64_t kBlockTokens = 16 * kTileRows;

// Calls worker(tokens) for blocks that cover `count` tokens. Few tokens make smaller blocks.
template <class MakeWorker>
void parallel_token_blocks(const Context& context, int64_t count, MakeWorker make_worker) {
  const int64_t blocks = round_up(ceil_div(count, kBlockTokens), context.threads);
  const int64_t step = round_up(ceil_div(count, blocks), kTileRows);
  parallel_workers(context, ceil_div(count, step), [&] {
    return [&, worker = make_worker()](int64_t task) { worker(Range::block(task, step, count)); };
  });
}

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

// total = leftᵀ · right, for the first `rows` channels of `left` and some `columns` of `right`.
template <class T>
void outer_products(const Rows<T>& left, int64_t rows, const Rows<T>& right, Range columns,
                    int64_t tokens, Strided<T> total, bool accumulate) {
  matmul<T>({rows, columns.size(), tokens, left.row(0), 1, left.stride,
             right.row(0) + columns.begin, right.stride, total.data, total.row_stride, accumulate});
}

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

  // output = x · (some rows and columns of this matrix) + bias. The first column starts a panel.
  void multiply(const Rows<T>& x, int64_t tokens, Range rows, Range some_columns, Strided<T> output,
                bool accumulate, const T* bias = nullptr) const {
    constexpr int64_t kDepth = 256;  // A longer run of additions would round more.
    some_columns.for_each_block(kWidth, [&](Range part) {
      const int64_t column = part.begin - some_columns.begin;
      rows.for_each_block(kDepth, [&](Range run) {
        const bool is_first = run.begin == rows.begin;
        matmul<T>({tokens, part.size(), run.size(), x.row(0) + (run.begin - rows.begin), x.stride,
                   1, panel(part.begin) + run.begin * kWidth, kWidth, output.data + column,
                   output.row_stride, accumulate || !is_first,
                   bias && is_first ? bias + column : nullptr});
      });
    });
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
