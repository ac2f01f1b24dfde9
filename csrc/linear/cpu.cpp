// The two products of a float32 linear layer on the CPU, between many rows of tokens and a small
// matrix. Both read and write strided rows in place.
//
// project: a task takes 96 rows through the whole weight, which is packed once into panels.
// outer: a task owns a block of the result and a part of the rows, which it adds 96 at a time.
#include "cpu/token_block.h"

namespace unihead::cpu {
namespace {

constexpr int64_t kWidth = Panels<float>::kWidth;

// output = rows · weightᵀ + bias
struct ProjectParams {
  UNIHEAD_KEYWORDS(
    Tensor<2> rows, weight;  // (N, K) with contiguous rows, and (M, K) in any layout.
    OptionalTensor<1> bias;  // Contiguous.
    Tensor<2> output;        // (N, M), with contiguous rows.
  )
};

// total = leftᵀ · right. All have contiguous rows.
struct OuterParams {
  UNIHEAD_KEYWORDS(
    Tensor<2> left;           // (N, M)
    OptionalTensor<2> right;  // (N, K). Without it, `left` again.
    Tensor<2> total;          // (M, K)
  )
};

Strided<float> matrix(const Tensor<2>& tensor) {
  return {tensor.at<float>(), tensor.stride[0], tensor.stride[1]};
}

void project(const ProjectParams& p, const Context& context) {
  const int64_t depth = p.rows.size[1], outputs = p.output.size[1];
  const Panels<float> weight(depth, outputs);
  weight.pack(matrix(p.weight).transposed(), context);
  parallel_token_blocks(context, p.rows.size[0], [&] {
    return [&, x = Rows<float>(depth)](Range tokens) {
      TokenBlock block(tokens, p.rows.size[0]);
      block.pack(matrix(p.rows), x);
      block.project(x, weight, {0, depth}, {0, outputs},
                    {.matrix = matrix(p.output).from(tokens.begin, 0), .bias = p.bias.at<float>()});
    };
  });
}

// Of a symmetric result, only the panels on and above the diagonal are computed.
class Outer {
 public:
  Outer(const OuterParams& p, const Context& context)
      : p_(p),
        is_symmetric_(!p.right),
        count_(p.left.size[0]),
        height_(p.total.size[0]),
        width_(p.total.size[1]),
        tall_(even_step(height_, 512)),  // A block's sums fill half of a second-level cache.
        wide_(is_symmetric_ ? tall_ : even_step(width_, 256)),
        across_(ceil_div(width_, wide_)),
        blocks_(ceil_div(height_, tall_) * across_),
        parts_(count_parts(context.threads)),
        other_parts_((parts_ - 1) * height_ * width_) {}

  void compute(const Context& context) const {
    parallel_for(context, parts_ * blocks_, [&](int64_t task) {
      const int64_t block = task % blocks_;
      add_block(task / blocks_, Range::block(block / across_, tall_, height_),
                Range::block(block % across_, wide_, width_));
    });
    if (parts_ > 1) parallel_shares(context, height_, [&](Range rows) { add_parts(rows); });
    if (!is_symmetric_) return;
    parallel_for(context, ceil_div(height_, kWidth) - 1,
                 [&](int64_t task) { mirror(Range::block(task, kWidth, height_)); });
  }

 private:
  static int64_t even_step(int64_t total, int64_t most) {
    return round_up(ceil_div(total, ceil_div(total, most)), kWidth);
  }

  // Enough to keep the threads equally busy, but each long enough to repay its own sums.
  int64_t count_parts(int threads) const {
    const int64_t wanted = threads % blocks_ == 0   ? threads / blocks_
                           : blocks_ % threads == 0 ? 1
                                                    : ceil_div(4 * threads, blocks_);
    return std::min(wanted, ceil_div(count_, kBlockTokens));
  }

  Strided<float> sums_of(int64_t part) const {
    if (part == 0) return matrix(p_.total);
    return {&other_parts_[(part - 1) * height_ * width_], width_, 1};
  }

  void add_block(int64_t part, Range rows, Range columns) const {
    if (is_symmetric_ && columns.begin < rows.begin) return;
    const bool on_diagonal = is_symmetric_ && columns.begin == rows.begin;
    const Tensor<2>& other = is_symmetric_ ? p_.left : p_.right;
    const Rows<float> left(rows.size()), right(columns.size());
    const Strided<float> sums = sums_of(part).from(rows.begin, columns.begin);
    const Range share = Range::share(part, parts_, count_);
    share.for_each_block(kBlockTokens, [&](Range tokens) {
      TokenBlock block(tokens, share.end);
      block.pack(matrix(p_.left).from(0, rows.begin), left);
      if (!on_diagonal) block.pack(matrix(other).from(0, columns.begin), right);
      Range{0, columns.size()}.for_each_block(kWidth, [&](Range panel) {
        block.outer(
            left, on_diagonal ? panel.end : rows.size(), on_diagonal ? left : right, panel,
            {.matrix = sums.from(0, panel.begin), .accumulate = tokens.begin > share.begin});
      });
    });
  }

  // Adds the other parts to the first.
  void add_parts(Range rows) const {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t first = is_symmetric_ ? row / kWidth * kWidth : 0;
      for (int64_t part = 1; part < parts_; ++part) {
        add_run(sums_of(0).row(row) + first, sums_of(part).row(row) + first, width_ - first);
      }
    }
  }

  // Copies one panel's rows into the columns below them.
  void mirror(Range rows) const {
    const Strided<float> total = sums_of(0);
    copy_matrix<float>(rows.size(), width_ - rows.end, total.from(rows.begin, rows.end),
                       total.from(rows.end, rows.begin).transposed());
  }

  const OuterParams& p_;
  const bool is_symmetric_;
  const int64_t count_, height_, width_, tall_, wide_, across_, blocks_, parts_;
  const Scratch<float> other_parts_;
};

void outer(const OuterParams& p, const Context& context) { Outer(p, context).compute(context); }

const Kernel kProject("linear_project", project);
const Kernel kOuter("linear_outer", outer);

}  // namespace
}  // namespace unihead::cpu
