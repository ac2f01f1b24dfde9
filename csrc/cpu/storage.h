// For kernels that memory bounds: tokens stay in bfloat16 there, and are floats only in registers.
#pragma once

#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace unihead::cpu {

struct Bfloat16 {
  uint16_t bits;
};

template <int Bytes>
struct VectorOf<Bfloat16, Bytes> : VectorOf<float, Bytes> {};

// The type in which values that are stored as S are computed.
template <class S>
using Real = Lane<Vec<S>>;

// Calls body(S{}) with the type in which a tensor's values are stored.
template <class Body>
void with_storage_type(DType dtype, Body body) {
  dtype == DType::bfloat16 ? body(Bfloat16{}) : with_real_type(dtype, body);
}

// The nearest values that S holds, with ties to even.
template <class S>
UNIHEAD_INLINE Vec<S> rounded(Vec<S> x) {
  if constexpr (std::is_same_v<S, Bfloat16>) {
    const auto bits = std::bit_cast<Vec<uint32_t>>(x);
    const Vec<uint32_t> nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000;
    return x == x ? std::bit_cast<Vec<float>>(nearest) : broadcast(NAN);
  } else {
    return x;
  }
}

using Bfloat16Lanes = VectorOf<uint16_t, kVectorBytes / 2>::type;

UNIHEAD_INLINE Vec<float> load(const Bfloat16* from, int count) {
#ifdef __AVX512F__
  const auto narrow = Bfloat16Lanes(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
  Bfloat16Lanes narrow{};
  std::memcpy(&narrow, from, count * sizeof(Bfloat16));
#endif
  return std::bit_cast<Vec<float>>(__builtin_convertvector(narrow, Vec<uint32_t>) << 16);
}

UNIHEAD_INLINE void store(Bfloat16* to, Vec<float> vector, int count) {
  const auto bits = std::bit_cast<Vec<uint32_t>>(rounded<Bfloat16>(vector));
  const auto narrow = __builtin_convertvector(bits >> 16, Bfloat16Lanes);
#ifdef __AVX512F__
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, __m256i(narrow));
#else
  std::memcpy(to, &narrow, count * sizeof(Bfloat16));
#endif
}

}  // namespace unihead::cpu
