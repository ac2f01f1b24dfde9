// The gradient of a sampled map: each sample adds a row of channels to its four corners.
//
// Atomic additions are the limit of a backward pass. So samples are sorted by cell (sort.cuh), and
// a lane sums in registers all that neighbouring samples add to a pixel before it sends the total.
#pragma once

#include "cuda/gather.cuh"

namespace unihead::gpu {

using Fixed = long long;

// Where gradients accumulate, until `finish_sums` converts them.
//
// Float addition depends on its order. For reproducible results the totals are fixed-point instead,
// at a scale that makes the caller's bound on them fill 62 bits.
struct Sums {
  UNIHEAD_KEYWORDS(
    OptionalTensor<3> sums;  // (batch, tokens, channels and padding), float32 or int64.
    // With int64: the bound, then zero, which a non-finite term replaces with NaN.
    OptionalTensor<1> range;
  )

  // The position in its row of a channel of features of type T. A lane with 8 channels sends two
  // 16-byte additions, and this order makes each fill a 32-byte sector with the next lane's. It
  // stays within groups of 16 channels.
  template <class T>
  UNIHEAD_INLINE static int slot(int channel) {
    if (WideChunk<T>::kSize == 4) return channel;
    return (channel & ~12) | (channel & 4) << 1 | (channel & 8) >> 1;
  }

  UNIHEAD_INLINE explicit operator bool() const { return bool(sums); }
  bool is_fixed() const { return sums && sums.dtype == DType::int64; }

  __device__ __forceinline__ float bound() const { return *range.at<float>(0); }
  __device__ __forceinline__ float& fault() const { return *range.at<float>(1); }

  // A power of two, so that scaling is exact.
  __device__ __forceinline__ float fixed_scale() const {
    constexpr int kBias = 127, kFractionBits = 23;
    const int exponent = static_cast<int>(__float_as_uint(bound()) >> kFractionBits & 0xff) - kBias;
    return __uint_as_float((min(61 - exponent, kBias - 1) + kBias) << kFractionBits);
  }

  template <class T, class Total>
  __device__ __forceinline__ Axis<Total> rows(int64_t image, int channel) const {
    return Axis<Total>::of(sums, 1, image).beside(slot<T>(channel));
  }
};

// Adds a chunk of channels to the row of totals that holds the first of them at `to`.
template <class T, class Total, int N>
__device__ __forceinline__ void send(Total* to, const Total (&values)[N]) {
  if constexpr (std::is_same_v<Total, Fixed>) {
    static_assert(N == 1);
    atomicAdd(reinterpret_cast<unsigned long long*>(to), values[0]);
  } else if constexpr (N == 1) {
    atomicAdd(to, values[0]);
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      reduce_add(to + Sums::slot<T>(i), {values[i], values[i + 1], values[i + 2], values[i + 3]});
    }
  }
}

// A sample's corners, with left and right exchanged in every other cell. Sorted cells come from
// left to right, so a pixel keeps its place from one cell to the next, and its total need not move.
struct Places {
  int token[kCorners];  // Or kOffMap.
  Shares shares;

  // Takes values from the order of corners to that of places, and back.
  template <class T>
  __device__ __forceinline__ static void exchange(const Cell& cell, T (&values)[kCorners]) {
#pragma unroll
    for (int left = 0; left < kCorners; left += 2) {
      const T first = values[left], second = values[left + 1];
      values[left] = cell.first & 1 ? second : first;
      values[left + 1] = cell.first & 1 ? first : second;
    }
  }

  __device__ __forceinline__ static Places of(const Cell& cell, const Shares& shares) {
    Places places = {{}, shares};
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      places.token[corner] = cell.has(corner) ? cell.token(corner) : kOffMap;
    }
    exchange(cell, places.token);
    exchange(cell, places.shares.of);
    return places;
  }

  __device__ __forceinline__ Places from(int owner, const Team& team) const {
    return {{team.from(owner, token[0]), team.from(owner, token[1]), team.from(owner, token[2]),
             team.from(owner, token[3])},
            shares.from(owner, team)};
  }
};

// One lane's running totals for the pixel in each place.
template <class Chunk, class Total>
class RunningTotals {
  using T = typename Chunk::Element;

 public:
  __device__ __forceinline__ RunningTotals(const Sums& sums, int64_t image, int channel,
                                           bool wanted)
      : sums_(sums), rows_(sums.rows<T, Total>(image, channel)), wanted_(wanted) {
    if constexpr (std::is_same_v<Total, Fixed>) scale_ = sums.fixed_scale();
  }

  // `on_arrival(place)` is called for each place that gets a new pixel.
  template <class Callback>
  __device__ __forceinline__ void add(const Places& places, const Chunk& gradient,
                                      Callback on_arrival) {
    bool arrives[kCorners];
#pragma unroll
    for (int place = 0; place < kCorners; ++place) {
      arrives[place] = places.token[place] != tokens_[place];
    }
    if (arrives[0] | arrives[1] | arrives[2] | arrives[3]) {
#pragma unroll
      for (int place = 0; place < kCorners; ++place) {
        if (arrives[place]) on_arrival(place);
        flush(place, arrives[place]);
        tokens_[place] = places.token[place];
      }
    }
#pragma unroll
    for (int place = 0; place < kCorners; ++place) {
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) {
        totals_[place][i] += to_total(places.shares.of[place] * gradient[i], place);
      }
    }
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int place = 0; place < kCorners; ++place) flush(place, true);
    if (saw_non_finite_ && wanted_) sums_.fault() = NAN;
  }

 private:
  __device__ __forceinline__ void flush(int place, bool is_due) {
    if (is_due & wanted_ & (tokens_[place] != kOffMap))
      send<T>(rows_.at(tokens_[place]), totals_[place]);
#pragma unroll
    for (Total& total : totals_[place]) total = is_due ? 0 : total;
  }

  __device__ __forceinline__ Total to_total(float term, int place) {
    if constexpr (std::is_same_v<Total, Fixed>) {
      const bool is_finite = fabsf(term) < INFINITY;
      saw_non_finite_ |= !is_finite && tokens_[place] != kOffMap;
      return __float2ll_rn(is_finite && tokens_[place] != kOffMap ? term * scale_ : 0);
    } else {
      return term;
    }
  }

  const Sums& sums_;
  const Axis<Total> rows_;
  const bool wanted_;
  float scale_ = 1;
  bool saw_non_finite_ = false;
  int tokens_[kCorners] = {kOffMap, kOffMap, kOffMap, kOffMap};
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
