#include "cpu/matmul.h"

namespace unihead::cpu {
namespace {

struct PlainProducts {
  template <class T>
  UNIHEAD_INLINE static Vec<T> add(Vec<T> sum, T a, Vec<T> b) {
    return sum + broadcast(a) * b;
  }
};

#ifdef __AVX512F__
// In assembly, since the rest of this library must run on processors without AVX512-BF16.
struct PairedProducts {
  UNIHEAD_INLINE static Vec<float> add(Vec<float> sum, float a, Vec<float> b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_ps(a)), "v"(b));
    return sum;
  }
};
#endif

// Rows × Vectors of c stay in registers for the whole depth. A Ragged tile is one short vector
// wide.
template <class Products, int Rows, int Vectors, bool Ragged, bool Fetches = false, class T>
__attribute__((noinline, flatten)) void multiply_tile(const Matmul<T>& p, int64_t row,
                                                      int64_t column) {
  const int lanes = Ragged ? static_cast<int>(p.columns - column) : kLanes<T>;
  const int64_t a_row_stride = p.a_row_stride, a_depth_stride = p.a_depth_stride;
  const int64_t b_stride = p.b_stride, c_stride = p.c_stride;
  const T* a = p.a + row * a_row_stride;
  const T* b = p.b + column;
  T* c = p.c + row * c_stride + column;

  Vec<T> sum[Rows][Vectors];
  unroll<Rows>([&](auto r) { unroll<Vectors>([&](auto v) { sum[r][v] = Vec<T>{}; }); });
  // Asked for all at once, the lines would fill the queue of misses, and stall the multipliers.
  const Lookahead::Run run = Fetches ? p.lookahead->take(16 * p.depth) : Lookahead::Run{};
  const int64_t run_step = Fetches ? ceil_div(uint32_t(run.bytes), uint32_t(p.depth)) : 0;
  auto wanted = reinterpret_cast<uintptr_t>(run.first);
  for (int64_t step = p.depth; step > 0; --step, a += a_depth_stride, b += b_stride) {
    if constexpr (Fetches) {
      prefetch(reinterpret_cast<const void*>(wanted));
      wanted += run_step;
    }
    Vec<T> b_row[Vectors];
    unroll<Vectors>([&](auto v) { b_row[v] = load(b + v * kLanes<T>, lanes); });
    unroll<Rows>([&](auto r) {
      const T factor = a[r * a_row_stride];
      unroll<Vectors>([&](auto v) { sum[r][v] = Products::add(sum[r][v], factor, b_row[v]); });
    });
  }
  if (p.bias) {
    unroll<Vectors>([&](auto v) {
      const Vec<T> bias = load(p.bias + column + v * kLanes<T>, lanes);
      unroll<Rows>([&](auto r) { sum[r][v] += bias; });
    });
  }
  const bool accumulate = p.accumulate;
  unroll<Rows>([&](auto r) {
    unroll<Vectors>([&](auto v) {
      T* to = c + r * c_stride + v * kLanes<T>;
      store(to, accumulate ? load(to, lanes) + sum[r][v] : sum[r][v], lanes);
    });
  });
}

template <class Products, int Vectors, bool Ragged, class T>
void multiply_panel(const Matmul<T>& p, int64_t column) {
  // A narrow panel needs more rows to keep the multipliers busy.
  constexpr int kRows = Vectors < kTileVectors ? 8 : kTileRows;
  int64_t row = 0;
  for (; p.lookahead && !p.lookahead->empty() && row + kRows <= p.rows; row += kRows) {
    multiply_tile<Products, kRows, Vectors, Ragged, /*Fetches=*/true>(p, row, column);
  }
  for (; row + kRows <= p.rows; row += kRows)
    multiply_tile<Products, kRows, Vectors, Ragged>(p, row, column);
  for (; row + 4 <= p.rows; row += 4) multiply_tile<Products, 4, Vectors, Ragged>(p, row, column);
  for (; row + 2 <= p.rows; row += 2) multiply_tile<Products, 2, Vectors, Ragged>(p, row, column);
  if (row < p.rows) multiply_tile<Products, 1, Vectors, Ragged>(p, row, column);
}

// Covers the columns from `column` on with panels of this width, and the rest with narrower ones.
template <class Products, int Vectors, class T>
void multiply_panels(const Matmul<T>& p, int64_t column) {
  for (; column + Vectors * kLanes<T> <= p.columns; column += Vectors * kLanes<T>) {
    multiply_panel<Products, Vectors, false>(p, column);
  }
  if constexpr (Vectors > 1) {
    multiply_panels<Products, Vectors - 1>(p, column);
  } else if (column < p.columns) {
    multiply_panel<Products, 1, true>(p, column);
  }
}

}  // namespace

template <class T>
void matmul(const Matmul<T>& product) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<T, float>) {
    if (product.is_paired) return multiply_panels<PairedProducts, kTileVectors>(product, 0);
  }
#endif
  multiply_panels<PlainProducts, kTileVectors>(product, 0);
}

template void matmul(const Matmul<float>&);
template void matmul(const Matmul<double>&);

}  // namespace unihead::cpu
