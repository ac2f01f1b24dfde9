// Runs of indices, and the ways in which the kernels cut them up.
#pragma once

#include <algorithm>
#include <cstdint>

namespace unihead::cpu {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }

  // Empty, or of a negative size, if they share nothing.
  Range within(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  // The `index`th of the ranges of `step` that cover [0, total).
  static Range block(int64_t index, int64_t step, int64_t total) {
    return {index * step, std::min(total, (index + 1) * step)};
  }

  // The `index`th of `count` nearly equal ranges that cover [0, total).
  static Range share(int64_t index, int64_t count, int64_t total) {
    return {total * index / count, total * (index + 1) / count};
  }

  // Calls body(part) for each run of `step`, and for what is left.
  template <class Body>
  void for_each_block(int64_t step, Body body) const {
    for (int64_t first = begin; first < end; first += step) {
      body(Range{first, std::min(end, first + step)});
    }
  }

  // Calls body(group, part) for the part of this range in each group of `group_size`.
  template <class Body>
  void for_each_group(int64_t group_size, Body body) const {
    if (size() == 0) return;
    for (int64_t group = begin / group_size; group * group_size < end; ++group) {
      body(group,
           Range{std::max(begin, group * group_size), std::min(end, (group + 1) * group_size)});
    }
  }
};

}  // namespace unihead::cpu
