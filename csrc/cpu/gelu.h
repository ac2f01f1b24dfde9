// The exact GELU, x · Φ(x), and its derivative, on vectors.
#pragma once

#include <numbers>

#include "cpu/simd.h"

namespace unihead::cpu {

// Φ(x) within 3e-7, given bell = exp(-x²/2): formula 7.1.26 of Abramowitz and Stegun, halved.
UNIHEAD_INLINE Vec<float> normal_cdf(Vec<float> x, Vec<float> bell) {
  const Vec<float> t = 1.f / (1.f + 0.23164189f * max(x, -x));
  Vec<float> tail = broadcast(0.5307027145f);
  tail = tail * t - 0.7265760135f;
  tail = tail * t + 0.7107068705f;
  tail = tail * t - 0.142248368f;
  tail = tail * t + 0.127414796f;
  tail *= t * bell;
  return x < 0.f ? tail : 1.f - tail;
}

inline Vec<double> normal_cdf(Vec<double> x, Vec<double>) {
  for (int lane = 0; lane < kLanes<double>; ++lane) {
    x[lane] = std::erfc(-x[lane] / std::numbers::sqrt2) / 2;
  }
  return x;
}

template <class V>
struct Gelu {
  V value, slope;
};

template <class V>
UNIHEAD_INLINE Gelu<V> gelu(V x) {
  using T = Lane<V>;
  const V bell = exp2(x * x * T(-kLog2E / 2));
  const V cdf = normal_cdf(x, bell);
  return {x * cdf, cdf + x * bell * T(std::numbers::inv_sqrtpi / std::numbers::sqrt2)};
}

}  // namespace unihead::cpu
