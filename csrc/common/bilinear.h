// The bilinear rule of every deformable kernel, on every device.
//
// A sample is zero unless -1 < y < height and -1 < x < width, and corners off the map count as
// zero. At a whole pixel the derivative is the right-hand one. A NaN position has no corners and
// NaN weights, so it reads nothing, yet shows in the result.
#pragma once

#include <cmath>

#include "common/tensor.h"

namespace unihead {

inline constexpr int kCorners = 4;  // Top left, top right, bottom left, bottom right.
inline constexpr int kOffMap = -1;

// Free of branches, so that the CPU compiler can vectorise a loop over samples.
template <class Real>
struct Bilinear {
  int pixel[kCorners];  // y · width + x, or kOffMap.
  Real down, right;     // The position's distance from the top left corner.

  Bilinear() = default;

  UNIHEAD_INLINE Bilinear(Real y, Real x, int height, int width) {
    const bool on_map = (y > Real(-1)) & (y < Real(height)) & (x > Real(-1)) & (x < Real(width));
    const Real top = std::floor(on_map ? y : Real(0));
    const Real left = std::floor(on_map ? x : Real(0));
    const Real nan_or_zero = y != y ? y : x != x ? x : Real(0);
    down = on_map ? y - top : nan_or_zero;
    right = on_map ? x - left : nan_or_zero;

    const int row = static_cast<int>(top), column = static_cast<int>(left);
    const bool has_top = on_map & (row >= 0), has_bottom = on_map & (row + 1 < height);
    const bool has_left = column >= 0, has_right = column + 1 < width;
    const int first = row * width + column;
    pixel[0] = has_top & has_left ? first : kOffMap;
    pixel[1] = has_top & has_right ? first + 1 : kOffMap;
    pixel[2] = has_bottom & has_left ? first + width : kOffMap;
    pixel[3] = has_bottom & has_right ? first + width + 1 : kOffMap;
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
