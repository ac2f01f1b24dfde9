// One task's own copy of a map's gradient. Tasks that scatter into the same map each have one, and
// those are then added in a fixed order, so the result is repeatable and needs no atomics.
//
// Samples mostly lie near their queries, so only the run of pixels that a task reaches is ever
// zeroed or read.
#pragma once

#include "cpu/range.h"
#include "cpu/simd.h"

namespace unihead::cpu {

template <class T>
class PartialSums {
 public:
  PartialSums() = default;
  PartialSums(T* data, int64_t width) : data_(data), width_(width) {}

  T* pixel(int64_t index) const { return data_ + index * width_; }

  // Must come before anything is added to these pixels.
  void reach(Range pixels) {
    if (pixels.size() <= 0) return;
    if (reached_.size() == 0) reached_ = {pixels.begin, pixels.begin};
    const Range all{std::min(pixels.begin, reached_.begin), std::max(pixels.end, reached_.end)};
    std::fill(pixel(all.begin), pixel(reached_.begin), T{});
    std::fill(pixel(reached_.end), pixel(all.end), T{});
    reached_ = all;
  }

  // `totals` starts at the first of `pixels`.
  void add_to_totals(Range pixels, T* totals) const {
    const Range shared = pixels.within(reached_);
    if (shared.size() <= 0) return;
    add_run(totals + (shared.begin - pixels.begin) * width_, pixel(shared.begin),
            shared.size() * width_);
  }

 private:
  T* data_ = nullptr;
  int64_t width_ = 0;
  Range reached_{};
};

}  // namespace unihead::cpu
