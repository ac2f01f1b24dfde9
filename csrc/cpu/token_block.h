// One thread's matrix products on a block of up to 96 tokens, during which it fetches the next.
#pragma once

#include "cpu/lookahead.h"
#include "cpu/packing.h"

namespace unihead::cpu {

// Calls worker(tokens) for blocks that cover `count` tokens. A task is several in a row, so that
// the next block mostly goes to the thread that has fetched it.
template <class MakeWorker>
void parallel_token_blocks(const Context& context, int64_t count, MakeWorker make_worker) {
  const int64_t tasks = round_up(ceil_div(count, 8 * kBlockTokens), context.threads);
  const int64_t step = round_up(ceil_div(count, tasks), kTileRows);
  parallel_workers(context, ceil_div(count, step), [&] {
    return [&, worker = make_worker()](int64_t task) {
      Range::block(task, step, count).for_each_block(kBlockTokens, std::cref(worker));
    };
  });
}

// Where a product goes.
struct Target {
  Strided<float> matrix;  // With contiguous rows.
  bool accumulate = false;
  const float* bias = nullptr;
};

class TokenBlock {
 public:
  // `total` counts the tokens of all blocks.
  TokenBlock(Range tokens, int64_t total)
      : tokens_(tokens), next_{tokens.end, std::min(total, tokens.end + kBlockTokens)} {}

  // `matrix` has a contiguous row for each token of all blocks.
  void pack(Strided<const float> matrix, const Rows<float>& rows) {
    rows.pack(matrix.row(tokens_.begin), matrix.row_stride, tokens_.size());
    fetch_next(matrix, rows.channels);
  }

  void fetch(Strided<const float> matrix, int64_t columns) { fetch(matrix, tokens_, columns); }
  void fetch_next(Strided<const float> matrix, int64_t columns) { fetch(matrix, next_, columns); }

  // x · (some rows and columns of `weight`). The first of those columns starts a panel.
  void project(const Rows<float>& x, const Panels<float>& weight, Range rows, Range columns,
               Target to) {
    constexpr int64_t kDepth = 256;  // A longer run of additions would round more.
    columns.for_each_block(weight.kWidth, [&](Range panel) {
      const int64_t column = panel.begin - columns.begin;
      rows.for_each_block(kDepth, [&](Range run) {
        const bool is_first = run.begin == rows.begin;
        matmul<float>({.rows = tokens_.size(),
                       .columns = panel.size(),
                       .depth = run.size(),
                       .a = x.row(0) + (run.begin - rows.begin),
                       .a_row_stride = x.stride,
                       .a_depth_stride = 1,
                       .b = weight.panel(panel.begin) + run.begin * weight.kWidth,
                       .b_stride = weight.kWidth,
                       .c = to.matrix.data + column,
                       .c_stride = to.matrix.row_stride,
                       .accumulate = to.accumulate || !is_first,
                       .bias = to.bias && is_first ? to.bias + column : nullptr,
                       .lookahead = &lookahead_});
      });
    });
  }

  // leftᵀ · right, for the first `rows` channels of `left` and some `columns` of `right`.
  void outer(const Rows<float>& left, int64_t rows, const Rows<float>& right, Range columns,
             Target to) {
    matmul<float>({.rows = rows,
                   .columns = columns.size(),
                   .depth = tokens_.size(),
                   .a = left.row(0),
                   .a_row_stride = 1,
                   .a_depth_stride = left.stride,
                   .b = right.row(0) + columns.begin,
                   .b_stride = right.stride,
                   .c = to.matrix.data,
                   .c_stride = to.matrix.row_stride,
                   .accumulate = to.accumulate,
                   .bias = to.bias,
                   .lookahead = &lookahead_});
  }

 private:
  void fetch(Strided<const float> matrix, Range rows, int64_t columns) {
    if (!matrix.data || rows.size() == 0) return;
    lookahead_.add(matrix.row(rows.begin), matrix.row_stride, rows.size(), columns);
  }

  const Range tokens_, next_;
  Lookahead lookahead_;
};

}  // namespace unihead::cpu
