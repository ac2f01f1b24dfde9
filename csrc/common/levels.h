// The levels of a feature pyramid, stored as one run of tokens: level after level, row after row.
// The table travels by value, so a launch copies nothing to the device.
#pragma once

#include "common/tensor.h"

namespace unihead {

inline constexpr int kMaxLevels = 16;  // Also MAX_LEVELS in unihead_ops/ops/_levels.py.

struct Levels {
  int count;
  int height[kMaxLevels];
  int width[kMaxLevels];
  int64_t start[kMaxLevels + 1];  // start[count] is the number of tokens.

  UNIHEAD_INLINE int level_of(int64_t token) const {
    int level = 0;
    while (level + 1 < count && token >= start[level + 1]) ++level;
    return level;
  }
};

// One integer for each level.
struct PerLevel {
  int count;
  int value[kMaxLevels];
};

}  // namespace unihead
