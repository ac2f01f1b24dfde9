// The two products of a float32 linear layer on the CPU, between many rows of tokens and a small
// matrix. Both read and write strided rows in place.
//
// project: a task takes 96 rows through the whole weight, which is packed once into panels.
// outer: a task owns a block of the result, and adds all rows to it, 96 at a time.
#include "cpu/packing.h"

namespace unihead::cpu {
namespace {

constexpr int64_t kWidth = Panels<float>::kWidth;

// output = rows · weightᵀ + bias
struct ProjectParams {
  Tensor<2> rows, weight;  // (N, K) with contiguous rows, and (M, K) in any layout.
  Tensor<1> bias;          // Contiguous, or null.
  Tensor<2> output;        // (N, M), with contiguous rows.

  static ProjectParams read(const Arguments& arguments) {
    return {arguments["rows"], arguments["weight"], arguments["bias"], arguments["output"]};
  }
};

// total = leftᵀ · right, added to it if `accumulate`. All have contiguous rows.
struct OuterParams {
  Tensor<2> left, right, total;  // (N, M), (N, K) and (M, K)
  bool accumulate;

  static OuterParams read(const Arguments& arguments) {
    return {arguments["left"], arguments["right"], arguments["total"], arguments["accumulate"]};
  }
};

void project(const ProjectParams& p, const Context& context) {
  constexpr int64_t kDepth = 256;  // A longer run of additions would round more.
  const int64_t count = p.rows.size[0], depth = p.rows.size[1], outputs = p.output.size[1];
  const Panels<float> weight(depth, outputs);
  parallel_for(context, ceil_div(outputs, kWidth), [&](int64_t panel) {
    const int64_t column = panel * kWidth;
    weight.pack_panel({p.weight.at<float>(), p.weight.stride[1], p.weight.stride[0]}, depth,
                      column);
  });

  const int64_t step =
      std::min(kBlockTokens, round_up(ceil_div(count, context.threads), kTileRows));
  parallel_workers(context, ceil_div(count, step), [&] {
    return [&, x = Rows<float>(depth), sums = Scratch<float>(kBlockTokens * kWidth)](int64_t task) {
      const int64_t first = task * step, rows = std::min(step, count - first);
      x.pack(p.rows.at<float>(first), p.rows.stride[0], rows);
      weight.for_each([&](int64_t column, int64_t width, const float* panel) {
        for (int64_t at = 0; at < depth; at += kDepth) {
          matmul<float>({rows, width, std::min(kDepth, depth - at), &x.numbers[at], x.stride, 1,
                         panel + at * kWidth, kWidth, sums.data(), kWidth, at > 0});
        }
        const float* bias = p.bias ? p.bias.at<float>() + column : nullptr;
        for (int64_t row = 0; row < rows; ++row) {
          float* to = p.output.at<float>(first + row) + column;
          for_each_vector<float>(width, [&](int64_t at, auto lanes) {
            const Vec<float> sum = load(&sums[row * kWidth + at], lanes);
            store(to + at, bias ? sum + load(bias + at, lanes) : sum, lanes);
          });
        }
      });
    };
  });
}

void outer(const OuterParams& p, const Context& context) {
  const int64_t count = p.left.size[0], height = p.left.size[1], width = p.right.size[1];
  // As large as a second-level cache holds, but enough of them for the threads.
  int64_t tall = std::min<int64_t>(512, std::bit_ceil(uint64_t(height)));
  int64_t wide = std::min<int64_t>(256, std::bit_ceil(uint64_t(width)));
  while (ceil_div(height, tall) * ceil_div(width, wide) < context.threads && tall * wide > 2048) {
    (wide > tall ? wide : tall) /= 2;
  }
  const int64_t across = ceil_div(width, wide);
  parallel_for(context, ceil_div(height, tall) * across, [&](int64_t task) {
    const int64_t top = task / across * tall, rows = std::min(tall, height - top);
    const int64_t side = task % across * wide, columns = std::min(wide, width - side);
    const Rows<float> left(rows);
    const Panels<float> right(kBlockTokens, columns), sums(rows, columns);
    if (p.accumulate) sums.pack({p.total.at<float>(top, side), p.total.stride[0], 1}, rows);
    for (int64_t first = 0; first < count; first += kBlockTokens) {
      const int64_t tokens = std::min(kBlockTokens, count - first);
      left.pack(p.left.at<float>(first, top), p.left.stride[0], tokens);
      right.pack({p.right.at<float>(first, side), p.right.stride[0], 1}, tokens);
      right.for_each([&](int64_t column, int64_t panel_width, const float* panel) {
        matmul<float>({rows, panel_width, tokens, left.numbers.data(), 1, left.stride, panel,
                       kWidth, sums.panel(column), kWidth, p.accumulate || first > 0});
      });
    }
    sums.for_each([&](int64_t column, int64_t panel_width, const float* panel) {
      copy_matrix<float>(rows, panel_width, {panel, kWidth, 1},
                         {p.total.at<float>(top, side + column), p.total.stride[0], 1});
    });
  });
}

const Kernel kProject("linear_project", project);
const Kernel kOuter("linear_outer", outer);

}  // namespace
}  // namespace unihead::cpu
