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
template <class Real>
struct BilinearWeights {
  Real down, right;  // The position's distance from the top left corner.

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

// A position, by its top left corner. That is (0, 0) for one that is off the map.
template <class Real, class Int>
struct BilinearCell : BilinearWeights<Real> {
  decltype(Real{} < Real{}) on_map;
  Int row, column;

  UNIHEAD_INLINE BilinearCell(Real y, Real x, Int height, Int width) {
    on_map = (y > -1) & (y < convert_number<Real>(height)) &  //
             (x > -1) & (x < convert_number<Real>(width));
    const Real y_on_map = on_map ? y : Real{}, x_on_map = on_map ? x : Real{};
    row = y_on_map < 0 ? Int{} - 1 : convert_number<Int>(y_on_map);
    column = x_on_map < 0 ? Int{} - 1 : convert_number<Int>(x_on_map);
    const Real nan_or_zero = y != y ? y : x != x ? x : Real{};
    this->down = on_map ? y - convert_number<Real>(row) : nan_or_zero;
    this->right = on_map ? x - convert_number<Real>(column) : nan_or_zero;
  }
};

// A position, by all four corners.
template <class Real, class Int = int>
struct Bilinear : BilinearWeights<Real> {
  Int pixel[kCorners];  // y · width + x, or kOffMap.

  Bilinear() = default;

  UNIHEAD_INLINE Bilinear(Real y, Real x, Int height, Int width) {
    const BilinearCell<Real, Int> cell(y, x, height, width);
    this->down = cell.down, this->right = cell.right;
    const auto has_top = cell.on_map & (cell.row >= 0);
    const auto has_bottom = cell.on_map & (cell.row + 1 < height);
    const auto has_left = cell.column >= 0, has_right = cell.column + 1 < width;
    const Int first = cell.row * width + cell.column, off_map = Int{} + kOffMap;
    pixel[0] = has_top & has_left ? first : off_map;
    pixel[1] = has_top & has_right ? first + 1 : off_map;
    pixel[2] = has_bottom & has_left ? first + width : off_map;
    pixel[3] = has_bottom & has_right ? first + width + 1 : off_map;
  }
};

}  // namespace unihead
