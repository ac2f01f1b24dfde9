// The bilinear rule of every deformable kernel, on every device.
//
// A sample is zero unless -1 < y < height and -1 < x < width, and corners off the map count as
// zero. At a whole pixel the derivative is the right-hand one. A NaN position has no corners and
// NaN weights, so it reads nothing, yet shows in the result.
#pragma once

#include <cmath>
#include <type_traits>

#include "common/tensor.h"

namespace unihead {

inline constexpr int kCorners = 4;  // Top left, top right, bottom left, bottom right.
inline constexpr int kOffMap = -1;

template <class To, class From>
UNIHEAD_INLINE To convert_number(From from) {
#ifndef __CUDACC__
  if constexpr (!std::is_arithmetic_v<From>) {
    return __builtin_convertvector(from, To);
  } else
#endif
    return static_cast<To>(from);
}

// Real and Int are numbers, or on the CPU vectors of them, so there are no branches.
template <class Real, class Int = int>
struct Bilinear {
  Int pixel[kCorners];  // y · width + x, or kOffMap.
  Real down, right;     // The position's distance from the top left corner.

  Bilinear() = default;

  UNIHEAD_INLINE Bilinear(Real y, Real x, Int height, Int width) {
    const Int off_map = Int{} + kOffMap;
    const auto on_map = (y > -1) & (y < convert_number<Real>(height)) &  //
                        (x > -1) & (x < convert_number<Real>(width));
    const Real y_on_map = on_map ? y : Real{}, x_on_map = on_map ? x : Real{};
    const Int row = y_on_map < 0 ? off_map : convert_number<Int>(y_on_map);
    const Int column = x_on_map < 0 ? off_map : convert_number<Int>(x_on_map);
    const Real nan_or_zero = y != y ? y : x != x ? x : Real{};
    down = on_map ? y - convert_number<Real>(row) : nan_or_zero;
    right = on_map ? x - convert_number<Real>(column) : nan_or_zero;

    const auto has_top = on_map & (row >= 0), has_bottom = on_map & (row + 1 < height);
    const auto has_left = column >= 0, has_right = column + 1 < width;
    const Int first = row * width + column;
    pixel[0] = has_top & has_left ? first : off_map;
    pixel[1] = has_top & has_right ? first + 1 : off_map;
    pixel[2] = has_bottom & has_left ? first + width : off_map;
    pixel[3] = has_bottom & has_right ? first + width + 1 : off_map;
  }

  UNIHEAD_INLINE Real weight(int corner) const {
    return (corner & 2 ? down : 1 - down) * (corner & 1 ? right : 1 - right);
  }

  // The sample, and its derivatives along y and x, from its corners' values. All three are linear,
  // so `value` may also hold each corner's dot product with an incoming gradient.
  UNIHEAD_INLINE Real blend(const Real (&value)[kCorners]) const {
    return weight(0) * value[0] + weight(1) * value[1] + weight(2) * value[2] +
           weight(3) * value[3];
  }
  UNIHEAD_INLINE Real slope_y(const Real (&value)[kCorners]) const {
    return (1 - right) * (value[2] - value[0]) + right * (value[3] - value[1]);
  }
  UNIHEAD_INLINE Real slope_x(const Real (&value)[kCorners]) const {
    return (1 - down) * (value[1] - value[0]) + down * (value[3] - value[2]);
  }
};

}  // namespace unihead
