// Channel attention's two matrix products on the CPU.
//
// A thread takes one head of a chunk of one level's tokens, a block of tokens at a time. It packs
// both operands. The right-hand one is cut into panels as wide as the register tile, each of which
// stays in the first-level cache while the left-hand one streams past.

#include <vector>

#include "channel_attention/params.h"
#include "cpu/packing.h"

namespace unihead::cpu {
namespace {

// The temperature's gradient is a sum over both Gram matrices whose terms mostly cancel, so it
// magnifies their errors, which grow with the run of tokens that one register sums.
constexpr int64_t kRunTokens = kBlockTokens / 3;

struct Chunk {
  int level;
  int64_t begin, end;
};

// Two heads of a large map make 64 tasks. Only the sizes decide, so that any thread count agrees.
std::vector<Chunk> chunks_of(const Levels& levels) {
  const int64_t most =
      std::clamp(ceil_div(levels.start[levels.count], 32), 4 * kBlockTokens, 8 * kBlockTokens);
  std::vector<Chunk> chunks;
  for (int level = 0; level < levels.count; ++level) {
    const int64_t first = levels.start[level], tokens = levels.start[level + 1] - first;
    for (int64_t index = 0, count = ceil_div(tokens, most); index < count; ++index) {
      const Range share = Range::share(index, count, tokens);
      chunks.push_back({level, first + share.begin, first + share.end});
    }
  }
  return chunks;
}

// One head of the block after the one at `first`.
template <class T>
void fetch_next(Lookahead& lookahead, const Tensor<4>& tokens, int64_t image, int64_t head,
                int64_t first, int64_t end) {
  const int64_t next = first + kBlockTokens;
  if (!tokens || next >= end) return;
  lookahead.add(tokens.at<T>(image, next, head), tokens.stride[1],
                std::min(kBlockTokens, end - next), tokens.size[3]);
}

template <class T>
void add_squares(const T* rows, int64_t stride, int64_t count, int64_t channels, T* sums) {
  for_each_vector<T>(channels, [&](int64_t channel, auto lanes) {
    constexpr int kSums = 8;  // Short sums, added as a tree, round less than one long one.
    Vec<T> sum[kSums] = {};
    for (int64_t first = 0; first < count; first += kSums) {
      unroll<kSums>([&](auto row) {
        if (first + row >= count) return;
        const Vec<T> vector = load(rows + (first + row) * stride + channel, lanes);
        sum[row] += vector * vector;
      });
    }
    const Vec<T> low = (sum[0] + sum[1]) + (sum[2] + sum[3]);
    add_to(sums + channel, low + ((sum[4] + sum[5]) + (sum[6] + sum[7])), lanes);
  });
}

template <class T>
void level_grams(const GramParams& p, const Context& context) {
  const int64_t batch = p.a.size[0], heads = p.a.size[2], rows = p.a.size[3], columns = p.b.size[3];
  const int64_t size = p.grams.size[3] * columns;
  const bool has_squares = p.grams.size[3] > rows;
  const std::vector<Chunk> chunks = chunks_of(p.sizes);
  const int64_t count = std::ssize(chunks);
  // Where each level is one chunk, there is nothing to add up.
  const bool is_direct =
      count == p.sizes.count && std::ranges::all_of(chunks, [&](const Chunk& chunk) {
        return chunk.begin == p.sizes.start[chunk.level];
      });
  const Scratch<T> partials(is_direct ? 0 : batch * count * heads * size);

  parallel_workers(context, batch * count * heads, [&] {
    return [&, a = Rows<T>(rows), b = Panels<T>(kBlockTokens, columns)](int64_t task) {
      const int64_t image = task / heads / count, head = task % heads;
      const Chunk chunk = chunks[task / heads % count];
      T* gram = is_direct ? p.grams.at<T>(image, chunk.level, head) : &partials[task * size];
      T* squares = gram + rows * columns;
      std::fill(squares, gram + size, T{});
      for (int64_t first = chunk.begin; first < chunk.end; first += kBlockTokens) {
        const int64_t tokens = std::min(kBlockTokens, chunk.end - first);
        a.pack(p.a.at<T>(image, first, head), p.a.stride[1], tokens);
        if (has_squares) add_squares(a.numbers.data(), a.stride, tokens, rows, squares);
        b.pack({p.b.at<T>(image, first, head), p.b.stride[1], 1}, tokens);
        Lookahead lookahead;
        for (const auto* x : {&p.b, &p.a})
          fetch_next<T>(lookahead, *x, image, head, first, chunk.end);
        b.for_each([&](int64_t column, int64_t width, const T* panel) {
          if (has_squares) add_squares(panel, b.kWidth, tokens, width, squares + columns + column);
          for (int64_t run = 0; run < tokens; run += kRunTokens) {
            matmul<T>({rows, width, std::min(kRunTokens, tokens - run), &a.numbers[run * a.stride],
                       1, a.stride, panel + run * b.kWidth, b.kWidth, gram + column, columns,
                       first + run > chunk.begin, nullptr, &lookahead});
          }
        });
      }
    };
  });
  if (is_direct) return;

  constexpr int64_t kPiece = 512;
  const int64_t pieces = ceil_div(size, kPiece);
  parallel_for(context, batch * heads * pieces, [&](int64_t task) {
    const int64_t image = task / pieces / heads, head = task / pieces % heads;
    const int64_t first = task % pieces * kPiece, length = std::min(kPiece, size - first);
    for (int level = 0; level < p.sizes.count; ++level) {
      std::fill_n(p.grams.at<T>(image, level, head) + first, length, T{});
    }
    for (int64_t chunk = 0; chunk < count; ++chunk) {
      const T* partial = &partials[((image * count + chunk) * heads + head) * size + first];
      T* gram = p.grams.at<T>(image, chunks[chunk].level, head) + first;
      add_run(gram, partial, length);
    }
  });
}

template <class T>
void apply_matrices(const ApplyParams& p, const Context& context) {
  const int64_t heads = p.x.size[2], depth = p.x.size[3], columns = p.out.size[3];
  const std::vector<Chunk> chunks = chunks_of(p.sizes);
  const int64_t count = std::ssize(chunks);

  parallel_workers(context, p.x.size[0] * heads * count, [&] {
    return [&, x = Rows<T>(depth), matrix = Panels<T>(depth, columns)](int64_t task) {
      // Heads share memory pages, so they come apart, and threads do not fault on the same ones.
      const int64_t image = task / count / heads, head = task / count % heads;
      const Chunk chunk = chunks[task % count];
      const auto& stride = p.matrices.stride;
      matrix.pack({p.matrices.at<T>(image, chunk.level, head), stride[4], stride[3]}, depth);
      for (int64_t first = chunk.begin; first < chunk.end; first += kBlockTokens) {
        const int64_t tokens = std::min(kBlockTokens, chunk.end - first);
        for (int64_t token = first; p.other && token < first + tokens; ++token) {
          const T* factors = p.factors.at<T>(image, chunk.level, head);
          const T* other = p.other.at<T>(image, token, head);
          T* out = p.out.at<T>(image, token, head);
          for (int64_t column = 0; column < columns; ++column) {
            out[column] = factors[column] * other[column];
          }
        }
        x.pack(p.x.at<T>(image, first, head), p.x.stride[1], tokens);
        Lookahead lookahead;
        for (const auto* x : std::initializer_list<const Tensor<4>*>{&p.out, &p.other, &p.x}) {
          fetch_next<T>(lookahead, *x, image, head, first, chunk.end);
        }
        matrix.for_each([&](int64_t column, int64_t width, const T* panel) {
          matmul<T>({tokens, width, depth, x.numbers.data(), x.stride, 1, panel, matrix.kWidth,
                     p.out.at<T>(image, first, head, column), p.out.stride[1], bool(p.other),
                     nullptr, &lookahead});
        });
      }
    };
  });
}

void run_grams(const GramParams& p, const Context& context) {
  with_real_type(p.a.dtype, [&]<class T>(T) { level_grams<T>(p, context); });
}

void run_apply(const ApplyParams& p, const Context& context) {
  with_real_type(p.x.dtype, [&]<class T>(T) { apply_matrices<T>(p, context); });
}

const Kernel kGrams("level_grams", run_grams);
const Kernel kApply("apply_matrices", run_apply);

}  // namespace
}  // namespace unihead::cpu
