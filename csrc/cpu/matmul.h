// One thread's matrix product, for blocks that are already in its cache. It packs nothing.
#pragma once

#include <cstdint>

#include "cpu/lookahead.h"
#include "cpu/simd.h"

namespace unihead::cpu {

// The register tile. A product is fastest when its sizes are multiples of these.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kVectorRegisters == 32 ? 4 : 2;

template <class T>
inline constexpr int kTileColumns = kTileVectors * kLanes<T>;

// c (rows × columns) = a (rows × depth) · b (depth × columns), added to c if `accumulate`.
// The rows of b and c are contiguous. `a` is read one number at a time, so it may be transposed.
template <class T>
struct Matmul {
  int64_t rows, columns, depth;
  const T* a;
  int64_t a_row_stride, a_depth_stride;
  const T* b;
  int64_t b_stride;
  T* c;
  int64_t c_stride;
  bool accumulate;
  const T* bias = nullptr;  // One row, which is added to all of them.
  Lookahead* lookahead = nullptr;
  bool is_paired = false;  // Each number of a and b is then two of bfloat16: see pairs.h.
};

template <class T>
void matmul(const Matmul<T>& product);

}  // namespace unihead::cpu
