// The neighbourhood of a few consecutive tokens, under a Size × Size kernel with zero padding.
#pragma once

#include "cpu/range.h"
#include "cpu/simd.h"

namespace unihead::cpu {

// Only a window of one token may reach off the map.
template <int Size, int Tokens>
struct Window {
  static constexpr int kTokens = Tokens, kReach = Size / 2;

  int64_t row, column, height, width;

  int64_t first() const { return row * width + column; }

  // Calls read(token of the level) once for each neighbour on the map, and then
  // use(token of the window, tap, what was read) for each token that has it under a tap.
  template <class Read, class Use>
  UNIHEAD_INLINE void for_each_tap(Read read, Use use) const {
    unroll<Size>([&](auto down) {
      unroll<Tokens + Size - 1>([&](auto across) {
        const int64_t y = row + (down - kReach), x = column + (across - kReach);
        if (Tokens == 1 && (y < 0 || y >= height || x < 0 || x >= width)) return;
        const auto value = read(y * width + x);
        unroll<Tokens>([&](auto token) {
          constexpr int kColumn = across - token;
          if constexpr (0 <= kColumn && kColumn < Size) {
            use(token, std::integral_constant<int, down * Size + kColumn>{}, value);
          }
        });
      });
    });
  }
};

// Covers some tokens of a level with body(window): wide ones inside, and single ones at the edges.
template <int Size, class Body>
void for_each_window(Range tokens, int64_t height, int64_t width, Body body) {
  constexpr int kWide = 4, kReach = Size / 2;
  tokens.for_each_group(width, [&](int64_t row, Range part) {
    const bool is_inside = kReach <= row && row < height - kReach;
    const int64_t end = part.end - row * width, wide_end = std::min(end, width - kReach);
    for (int64_t column = part.begin - row * width; column < end;) {
      if (is_inside && kReach <= column && column + kWide <= wide_end) {
        body(Window<Size, kWide>{row, column, height, width});
        column += kWide;
      } else {
        body(Window<Size, 1>{row, column++, height, width});
      }
    }
  });
}

}  // namespace unihead::cpu
