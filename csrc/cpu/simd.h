// Vectors as wide as the instruction set that this file is compiled for. They are the compiler's
// own vector types, so +, *, comparisons, ?: and indexing work on them, with scalars too.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/tensor.h"

namespace unihead::cpu {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};

template <class T>
using Vec = typename VectorOf<T, kVectorBytes>::type;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

// Integers with as many lanes as Vec<T>.
template <class T>
using IntVec = decltype(Vec<T>{} < Vec<T>{});

template <class V>
using Lane = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

// Calls body(0), …, body(Count - 1) with constants, which keeps arrays of vectors in registers.
template <int Count, class Body>
UNIHEAD_INLINE void unroll(Body body) {
  [&]<int... Index>(std::integer_sequence<int, Index...>) __attribute__((always_inline)) {
    (body(std::integral_constant<int, Index>{}), ...);
  }(std::make_integer_sequence<int, Count>{});
}

template <class T>
UNIHEAD_INLINE Vec<T> broadcast(T value) {
  return value -
         Vec<T>{};  // Unlike adding zero, subtracting it changes no value, so it folds away.
}

template <class T>
UNIHEAD_INLINE Vec<T> load(const T* from) {
  Vec<T> vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
UNIHEAD_INLINE void store(T* to, Vec<T> vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// The same for a vector type that may be narrower.
template <class V>
UNIHEAD_INLINE V load_as(const Lane<V>* from) {
  V vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class V>
UNIHEAD_INLINE void store_as(Lane<V>* to, V vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// 0, 1, 2, …
template <class V>
UNIHEAD_INLINE V lane_numbers() {
  V numbers;
  unroll<sizeof(V) / sizeof(Lane<V>)>([&](auto lane) { numbers[int{lane}] = lane; });
  return numbers;
}

// Where no instruction takes part of a vector. Inlined at every tap of an unrolled window, these
// loops would take Clang minutes to compile.
template <class T>
__attribute__((noinline, pure)) Vec<T> load_lanes(const T* from, int count) {
  Vec<T> vector{};
  for (int lane = 0; lane < count; ++lane) vector[lane] = from[lane];
  return vector;
}

template <class T>
__attribute__((noinline)) void store_lanes(T* to, Vec<T> vector, int count) {
  for (int lane = 0; lane < count; ++lane) to[lane] = vector[lane];
}

// The first `count` lanes, 0 <= count <= kLanes. The rest are zero, and their memory is untouched.
template <class T>
UNIHEAD_INLINE Vec<T> load(const T* from, int count) {
  if (__builtin_constant_p(count) && count == kLanes<T>) return load(from);
  if constexpr (std::is_same_v<T, float>) {
#if defined(__AVX512F__)
    return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
    return _mm256_maskload_ps(from, __m256i(Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < count));
#endif
  }
  return __builtin_expect(count == kLanes<T>, true) ? load(from) : load_lanes(from, count);
}

template <class T>
UNIHEAD_INLINE void store(T* to, Vec<T> vector, int count) {
  if (count == kLanes<T>) return store(to, vector);
  if constexpr (std::is_same_v<T, float>) {
#if defined(__AVX512F__)
    return _mm512_mask_storeu_ps(to, (1u << count) - 1, vector);
#elif defined(__AVX2__)
    return _mm256_maskstore_ps(to, __m256i(Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < count), vector);
#endif
  }
  store_lanes(to, vector, count);
}

template <class T>
UNIHEAD_INLINE void add_to(T* sums, Vec<T> term, int count) {
  store(sums, load(sums, count) + term, count);
}

// Starts to bring a cache line into the second-level cache. The address need not be valid.
UNIHEAD_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class T>
UNIHEAD_INLINE void prefetch_run(const T* first, int64_t count) {
  for (int64_t at = 0; at < count; at += 64 / sizeof(T)) prefetch(first + at);
}

// Covers [0, count) with body(first, lanes). For all but a last, short vector, `lanes` is a
// constant, so the loads and stores that take it compile to plain ones.
template <class T, class Body>
UNIHEAD_INLINE void for_each_vector(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + kLanes<T> <= count; first += kLanes<T>) {
    body(first, std::integral_constant<int, kLanes<T>>{});
  }
  if (first < count) body(first, static_cast<int>(count - first));
}

template <class T>
UNIHEAD_INLINE void add_run(T* sums, const T* terms, int64_t count) {
  for_each_vector<T>(
      count, [=](int64_t at, auto lanes) { add_to(sums + at, load(terms + at, lanes), lanes); });
}

template <class V>
UNIHEAD_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
UNIHEAD_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

// Combines a vector's halves until it is only Bytes long.
template <int Bytes, class V, class Combine>
UNIHEAD_INLINE auto fold(V vector, Combine combine) {
  if constexpr (sizeof(V) == Bytes) {
    return vector;
  } else {
    struct Halves {
      typename VectorOf<Lane<V>, sizeof(V) / 2>::type low, high;
    };
    const auto [low, high] = std::bit_cast<Halves>(vector);
    return fold<Bytes>(combine(low, high), combine);
  }
}

template <class V, class Combine>
UNIHEAD_INLINE Lane<V> reduce(V vector, Combine combine) {
  const auto pair = fold<2 * sizeof(Lane<V>)>(vector, combine);
  return combine(pair[0], pair[1]);
}

template <class V>
UNIHEAD_INLINE Lane<V> reduce_sum(V vector) {
  return reduce(vector, [](auto a, auto b) { return a + b; });
}

template <class V>
UNIHEAD_INLINE Lane<V> reduce_max(V vector) {
  return reduce(vector, [](auto a, auto b) { return max(a, b); });
}

template <class V>
UNIHEAD_INLINE Lane<V> reduce_min(V vector) {
  return reduce(vector, [](auto a, auto b) { return min(a, b); });
}

// Lane i of the result is lane source(i) of a and b, laid end to end.
template <class V, class Source>
UNIHEAD_INLINE V shuffle(V a, V b, Source) {
  return [&]<int... Index>(std::integer_sequence<int, Index...>) __attribute__((always_inline)) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, Source{}(Index)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Source{}(Index)...});
#endif
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(Lane<V>)>{});
}

// Within each run of Span lanes, one half of a and of b, Step lanes at a time in turn:
// a0, b0, a1, b1, … for Half 0 and Step 1. AVX2 needs one instruction only for a Span of 16 bytes,
// or a Step of 16 bytes.
template <int Half, int Span, int Step = 1, class V>
UNIHEAD_INLINE V interleave(V a, V b) {
  return shuffle(a, b, [](int lane) {
    const int piece = lane % Span / Step;
    return piece % 2 * int{sizeof(V) / sizeof(Lane<V>)} + lane / Span * Span + Half * Span / 2 +
           piece / 2 * Step + lane % Step;
  });
}

// Takes Count vectors as a matrix of lanes × Count numbers, row by row, and leaves a column in
// each.
template <class V, int Count>
UNIHEAD_INLINE void transpose(V (&vectors)[Count]) {
  constexpr int kCount = sizeof(V) / sizeof(Lane<V>), kInPart = 16 / sizeof(Lane<V>);
  // A perfect shuffle of each Rows vectors, which rotates the bits of an element's index.
  const auto rotate = [&]<int Rows, int Span>() __attribute__((always_inline)) {
    V shuffled[Count];
    unroll<Count / 2>([&](auto index) {
      constexpr int kFirst = index / (Rows / 2) * Rows + index % (Rows / 2);
      shuffled[2 * index] = interleave<0, Span>(vectors[kFirst], vectors[kFirst + Rows / 2]);
      shuffled[2 * index + 1] = interleave<1, Span>(vectors[kFirst], vectors[kFirst + Rows / 2]);
    });
    unroll<Count>([&](auto index) { vectors[index] = shuffled[index]; });
  };
  if constexpr (sizeof(V) == 32 && Count == kCount) {  // Each 16-byte square, and then the four.
    unroll<std::countr_zero(unsigned{kInPart})>(
        [&](auto) { rotate.template operator()<kInPart, kInPart>(); });
    unroll<kInPart>([&](auto index) {
      const V upper = vectors[index], lower = vectors[index + kInPart];
      vectors[index] = interleave<0, kCount, kInPart>(upper, lower);
      vectors[index + kInPart] = interleave<1, kCount, kInPart>(upper, lower);
    });
  } else {
    unroll<std::countr_zero(unsigned{kCount})>(
        [&](auto) { rotate.template operator()<Count, kCount>(); });
  }
}

// Four sums for little more than the price of one, since the vectors share their shuffles.
template <class V>
UNIHEAD_INLINE void reduce_sums(const V (&vectors)[4], Lane<V> (&sums)[4]) {
  constexpr int kQuads = sizeof(V) / sizeof(sums);
  if constexpr (kQuads == 0) {
    unroll<4>([&](auto index) { sums[index] = reduce_sum(vectors[index]); });
  } else {
    const auto merge = [](V a, V b) { return interleave<0, 4>(a, b) + interleave<1, 4>(a, b); };
    const V merged = merge(merge(vectors[0], vectors[2]), merge(vectors[1], vectors[3]));
    const auto total = fold<sizeof(sums)>(merged, [](auto a, auto b) { return a + b; });
    std::memcpy(sums, &total, sizeof(sums));
  }
}

inline constexpr double kLog2E = 1.4426950408889634;

// 2^x within two roundings, for x < 127. Below -125 it is zero, never subnormal, since arithmetic
// on subnormals is slow. NaN stays NaN.
UNIHEAD_INLINE Vec<float> exp2(Vec<float> x) {
  // Adding 1.5 · 2²³ rounds to a whole number, and leaves it in the low bits, here with the bias of
  // a float's exponent.
  constexpr float kRounder = 12582912.f + 127;
  const Vec<float> shifted = x + kRounder;
  const Vec<float> fraction = x - (shifted - kRounder);
  // A minimax fit of 2^f on [-0.5, 0.5].
  Vec<float> power = broadcast(1.5353362e-4f);
  power = power * fraction + 1.3398874e-3f;
  power = power * fraction + 9.6184374e-3f;
  power = power * fraction + 5.5503325e-2f;
  power = power * fraction + 2.4022648e-1f;
  power = power * fraction + 6.9314720e-1f;
  power = power * fraction + 1.f;
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, broadcast(-125.f), _CMP_NLT_UQ), power,
                                shifted - kRounder);
#else
  const auto scale = std::bit_cast<Vec<float>>(std::bit_cast<Vec<uint32_t>>(shifted) << 23);
  return x < -125.f ? Vec<float>{} : power * scale;
#endif
}

// log2(x) within a rounding or two, for finite x >= 1. NaN stays NaN.
UNIHEAD_INLINE Vec<float> log2(Vec<float> x) {
  constexpr int32_t kRootHalf = 0x3F3504F3;
  const auto bits = std::bit_cast<Vec<int32_t>>(x);
  const Vec<int32_t> exponent = (bits - kRootHalf) >> 23;
  const auto mantissa = std::bit_cast<Vec<float>>(bits - (exponent << 23));  // √½ to √2.
  // ln m = 2 · artanh((m - 1) / (m + 1)), whose series converges quickly.
  const Vec<float> s = (mantissa - 1.f) / (mantissa + 1.f), q = s * s;
  const Vec<float> series = 1.f + q * (1.f / 3 + q * (1.f / 5 + q * (1.f / 7 + q * (1.f / 9))));
  return x == x ? __builtin_convertvector(exponent, Vec<float>) + float(2 * kLog2E) * s * series
                : x;
}

// Double precision serves gradient checks, where accuracy matters and speed does not.
inline Vec<double> exp2(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::exp2(x[lane]);
  return x;
}

inline Vec<double> log2(Vec<double> x) {
  for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = std::log2(x[lane]);
  return x;
}

template <class V>
UNIHEAD_INLINE V exp(V x) {
  return exp2(x * Lane<V>(kLog2E));
}

}  // namespace unihead::cpu
