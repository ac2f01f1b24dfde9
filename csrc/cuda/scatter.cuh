// The gradient of a sampled map: each sample adds a row of channels to its four corners.
//
// Atomic additions are the limit of a backward pass. So samples are sorted by cell (sort.cuh), and
// a lane sums a cell's samples in registers before it sends one addition for each corner.
#pragma once

#include "cuda/gather.cuh"

namespace unihead::gpu {

using Fixed = long long;

// Where gradients accumulate, until `finish_sums` converts them.
//
// Float addition depends on its order. For reproducible results the totals are fixed-point instead,
// at a scale that makes the caller's bound on them fill 62 bits.
struct Sums {
  Tensor<3> totals;  // (batch, tokens, channels padded to 16), float32 or int64, or null.
  Tensor<1> range;   // With int64: the bound, then zero, which a non-finite term replaces with NaN.

  // The place of a channel in its row. A lane with 8 channels sends two 16-byte additions, and this
  // order makes each of them fill a 32-byte sector together with the next lane's.
  UNIHEAD_INLINE static int slot(int channel) {
    return (channel & ~12) | (channel & 4) << 1 | (channel & 8) >> 1;
  }

  bool is_fixed() const { return totals && totals.dtype == DType::int64; }

  __device__ __forceinline__ float bound() const { return *range.at<float>(0); }
  __device__ __forceinline__ float& fault() const { return *range.at<float>(1); }

  // A power of two, so that scaling is exact.
  __device__ __forceinline__ float fixed_scale() const {
    constexpr int kBias = 127, kFractionBits = 23;
    const int exponent = static_cast<int>(__float_as_uint(bound()) >> kFractionBits & 0xff) - kBias;
    return __uint_as_float((min(61 - exponent, kBias - 1) + kBias) << kFractionBits);
  }

  template <class Total>
  __device__ __forceinline__ Rows<Total> rows(int64_t image, int channel) const {
    return {static_cast<Total*>(totals.data) + totals.offset(image) + slot(channel),
            totals.stride[1]};
  }

  static Sums read(const Arguments& arguments) { return {arguments["sums"], arguments["range"]}; }
};

// Adds a chunk of channels to the row of totals that holds the first of them at `to`.
template <class Total, int N>
__device__ __forceinline__ void send(Total* to, const Total (&values)[N]) {
  if constexpr (std::is_same_v<Total, Fixed>) {
    static_assert(N == 1);
    atomicAdd(reinterpret_cast<unsigned long long*>(to), values[0]);
  } else if constexpr (N == 1) {
    atomicAdd(to, values[0]);
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      reduce_add(to + Sums::slot(i), {values[i], values[i + 1], values[i + 2], values[i + 3]});
    }
  }
}

// One lane's running totals for the corners of its current cell.
template <class Chunk, class Total>
class CellTotals {
 public:
  __device__ __forceinline__ CellTotals(const Sums& sums, int64_t image, int channel, bool wanted)
      : sums_(sums), rows_(sums.rows<Total>(image, channel)), wanted_(wanted) {
    if constexpr (std::is_same_v<Total, Fixed>) scale_ = sums.fixed_scale();
  }

  __device__ __forceinline__ const Cell& cell() const { return cell_; }

  // Sorted cells come from left to right, so the right corners can usually stay as the left ones.
  __device__ __forceinline__ void move_to(const Cell& next) {
    const bool slides = next.follows(cell_);
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      const bool stays = slides && corner % 2 == 1;
      if (wanted_ && cell_.has(corner) && !stays) send(rows_[cell_.token(corner)], totals_[corner]);
    }
#pragma unroll
    for (int left = 0; left < kCorners; left += 2) {
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) {
        totals_[left][i] = slides ? totals_[left + 1][i] : 0;
        totals_[left + 1][i] = 0;
      }
    }
    cell_ = next;
  }

  __device__ __forceinline__ void add(const Chunk& gradient, const Shares& shares) {
    if (cell_.is_empty()) return;
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) {
        totals_[corner][i] += to_total(shares.of[corner] * gradient[i]);
      }
    }
  }

  __device__ __forceinline__ void finish() {
    move_to({});
    if (saw_non_finite_ && wanted_) sums_.fault() = NAN;
  }

 private:
  __device__ __forceinline__ Total to_total(float term) {
    if constexpr (std::is_same_v<Total, Fixed>) {
      const bool is_finite = fabsf(term) < INFINITY;
      saw_non_finite_ |= !is_finite;
      return __float2ll_rn(is_finite ? term * scale_ : 0);
    } else {
      return term;
    }
  }

  const Sums& sums_;
  const Rows<Total> rows_;
  const bool wanted_;
  float scale_ = 1;
  bool saw_non_finite_ = false;
  Cell cell_ = {};
  Total totals_[kCorners][Chunk::kSize] = {};
};

// Calls `body.operator()<Chunk, Total>()`. Fixed-point totals take a channel a lane, which is what
// coalesces their 8-byte additions.
template <class Body>
void with_chunk_and_total(DType dtype, bool wide, const Sums& sums, Body&& body) {
  if (sums.is_fixed()) {
    with_element(dtype, [&]<class T>() { body.template operator()<NarrowChunk<T>, Fixed>(); });
  } else {
    with_chunk(dtype, wide, [&]<class Chunk>() { body.template operator()<Chunk, float>(); });
  }
}

}  // namespace unihead::gpu
