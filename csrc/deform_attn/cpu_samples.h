// What the CPU kernels share: one head's pixels, and the samples of a few queries.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "cpu/copy.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "deform_attn/params.h"

namespace unihead::cpu {

// One head's channels of each pixel of one image, in `value` or its gradient.
template <class T>
class HeadPixels {
 public:
  // `off_map` stands in for kOffMap: zeros to read, or a place for what is added to be lost.
  HeadPixels(T* first, int64_t stride, T* off_map)
      : first_(reinterpret_cast<uintptr_t>(first)),
        step_(stride * sizeof(T)),
        detour_(reinterpret_cast<uintptr_t>(off_map) - (first_ + kOffMap * step_)) {}

  // With no branch, since on a coarse level it is a toss-up whether a corner is on the map.
  UNIHEAD_INLINE T* operator[](int64_t pixel) const {
    return reinterpret_cast<T*>(first_ + pixel * step_ + (pixel >> 63 & detour_));
  }

 private:
  uintptr_t first_, step_, detour_;
};

// In the tensor, the other heads lie between one head's pixels, so they map to a fraction of the
// cache's sets. When each pixel is visited often, reading a dense copy is faster.
template <class T>
class ValueReader {
 public:
  ValueReader(const Tensor<4>& value, int64_t samples)
      : value_(value),
        copies_(samples >= 2 * value.size[1] && value.stride[1] != value.size[3]),
        copy_(copies_ ? value.size[1] * value.size[3] : 0),
        zeros_(value.size[3]) {}

  HeadPixels<T> pixels_of(int64_t image, int64_t head) {
    T* const first = value_.at<T>(image, 0, head);
    if (!copies_) return {first, value_.stride[1], zeros_.data()};
    const int64_t head_size = value_.size[3];
    if (std::exchange(copied_, first) != first) {
      copy_matrix<T>(value_.size[1], head_size, {first, value_.stride[1], 1},
                     {copy_.data(), head_size, 1});
    }
    return {copy_.data(), head_size, zeros_.data()};
  }

 private:
  const Tensor<4>& value_;
  const bool copies_;
  Scratch<T> copy_;
  std::vector<T> zeros_;
  T* copied_ = nullptr;
};

// Covers a head with body(first channel, a constant number of vectors, the lanes of each).
template <class T, class Body>
UNIHEAD_INLINE void for_each_channel_run(int64_t head_size, Body body) {
  constexpr std::integral_constant<int, kLanes<T>> kWhole;
  int64_t at = 0;
  for (; at + 4 * kWhole <= head_size; at += 4 * kWhole) {
    body(at, std::integral_constant<int, 4>{}, kWhole);
  }
  if (at + 2 * kWhole <= head_size) {
    body(at, std::integral_constant<int, 2>{}, kWhole);
    at += 2 * kWhole;
  }
  for_each_vector<T>(head_size - at, [&](int64_t more, auto lanes) {
    body(at + more, std::integral_constant<int, 1>{}, lanes);
  });
}

// The samples of a few queries of one head. They are kept as parallel arrays, so that their
// positions and corners are worked out a vector at a time.
template <class T>
class SampleBlock {
 public:
  using Ints = IntVec<T>;
  using Int = Lane<Ints>;

  // A sample's weight times each corner's, and each corner's pixel among all levels' or kOffMap.
  struct Corners {
    const T* shares;
    const Int* pixels;

    T share(int corner) const { return shares[corner * kLanes<T>]; }
    int64_t pixel(int corner) const { return pixels[corner * kLanes<T>]; }
  };

  SampleBlock(const DeformAttnParams& p, const Window& window)
      : per_query(p.weights.size[3]),
        max_queries(std::max<int64_t>(1, 128 / per_query)),
        capacity(round_up(max_queries * per_query, kLanes<T>)),
        weight(capacity),
        scale_y(capacity),
        scale_x(capacity),
        down(capacity),
        right(capacity),
        p_(p),
        window_(window),
        y_(capacity),
        x_(capacity),
        pixels_(kCorners * capacity),
        shares_(kCorners * capacity) {
    if (p.value.size[1] > std::numeric_limits<int32_t>::max()) {
      throw std::length_error("the levels of one image have more than 2^31 pixels in all");
    }
    for (int level = 0; level < p.points.count; ++level) levels_[level] = p.level(level);
    for (int64_t query = 0; query < max_queries; ++query) {
      for (int level = 0; level < p.points.count; ++level) {
        height_.insert(height_.end(), p.points.value[level], levels_[level].height);
        width_.insert(width_.end(), p.points.value[level], levels_[level].width);
        start_.insert(start_.end(), p.points.value[level], levels_[level].start);
      }
    }
    height_.resize(capacity), width_.resize(capacity), start_.resize(capacity);
    if (window) list_taps();
  }

  // Works out the samples of `queries` queries from `first_query` on.
  void place(int64_t image, int64_t head, int64_t first_query, int64_t queries) {
    for (int64_t query = 0; query < queries; ++query) {
      const T* locations = p_.locations.at<T>(image, first_query + query, head);
      const T* weights = p_.weights.at<T>(image, first_query + query, head);
      if (first_query + query + max_queries < p_.weights.size[1]) {  // Other heads lie between.
        prefetch_run(locations + max_queries * p_.locations.stride[1], 2 * per_query);
        prefetch_run(weights + max_queries * p_.weights.stride[1], per_query);
      }
      if (window_) {
        collect_taps(image, head, first_query + query, locations, weights, query * per_query);
      } else if (p_.reference) {
        place_around_reference(image, first_query + query, locations, query * per_query);
        softmax(weights, &weight[query * per_query]);
      } else {
        place_absolute(locations, weights, query * per_query);
      }
    }
    count = queries * per_query;
    if (window_) place_taps();
    find_corners();
  }

  // Calls body(sample, its Corners) for one query of the block.
  template <class Body>
  UNIHEAD_INLINE void for_each_sample(int64_t query, Body body) const {
    const T* const shares = shares_.data();
    const Int* const pixels = pixels_.data();
    const uint64_t first = query * per_query, end = first + per_query;
    for (uint64_t sample = first; sample < end; ++sample) {
      const uint64_t at = sample + sample / kLanes<T> * kLanes<T> * (kCorners - 1);
      body(sample, Corners{shares + at, pixels + at});
    }
  }

  // The pixels that the block's corners touch.
  Range reach() const {
    Ints first = Ints{} + std::numeric_limits<int32_t>::max(), last = Ints{} + kOffMap;
    for (int64_t at = 0; at < kCorners * round_up(count, kLanes<T>); at += kLanes<T>) {
      const Ints pixel = load(&pixels_[at]);
      first = pixel == kOffMap ? first : min(first, pixel);
      last = max(last, pixel);
    }
    return {reduce_min(first), int64_t{reduce_max(last)} + 1};
  }

  const int64_t per_query, max_queries, capacity;
  int64_t count = 0;
  std::vector<T> weight;
  std::vector<T> scale_y, scale_x;  // A position's derivative with respect to its location.
  Scratch<T> down, right;

 private:
  __attribute__((flatten)) void find_corners() const {
    // Copies, which the stores cannot be thought to change.
    const T *y = y_.data(), *x = x_.data(), *weights = weight.data();
    const Int *height = height_.data(), *width = width_.data(), *start = start_.data();
    T *shares = shares_.data(), *downs = down.data(), *rights = right.data();
    Int* pixels = pixels_.data();
    for (int64_t at = 0, end = count; at < end; at += kLanes<T>) {
      const Bilinear<Vec<T>, Ints> samples(load(y + at), load(x + at), load(height + at),
                                           load(width + at));
      const Vec<T> factor = load(weights + at);
      const Ints first = load(start + at);
      store(downs + at, samples.down);
      store(rights + at, samples.right);
      unroll<kCorners>([&](auto c) {
        const Ints pixel = samples.pixel[c];
        store(shares + kCorners * at + c * kLanes<T>, factor * samples.weight(c));
        store(pixels + kCorners * at + c * kLanes<T>, pixel == kOffMap ? pixel : first + pixel);
      });
    }
  }

  UNIHEAD_INLINE void set(int64_t index, const T* location, Placement<T> along_x,
                          Placement<T> along_y) {
    x_[index] = along_x.position(location[0]);
    y_[index] = along_y.position(location[1]);
    scale_x[index] = along_x.scale;
    scale_y[index] = along_y.scale;
  }

  void place_absolute(const T* locations, const T* weights, int64_t first) {
#pragma omp simd
    for (int64_t sample = 0; sample < per_query; ++sample) {
      const int64_t index = first + sample;
      set(index, locations + 2 * sample, Placement<T>::absolute(width_[index]),
          Placement<T>::absolute(height_[index]));
      weight[index] = weights[sample];
    }
  }

  void place_around_reference(int64_t image, int64_t query, const T* offsets, int64_t index) {
    for (int level = 0; level < p_.points.count; ++level) {
      const int points = p_.points.value[level];
      const auto along = [&](int axis, int size) {
        const T centre = *p_.reference.at<T>(image, query, level, axis);
        if (p_.reference.size[3] == 2) return Placement<T>::around_point(size, centre);
        return Placement<T>::around_box(size, centre,
                                        *p_.reference.at<T>(image, query, level, axis + 2), points);
      };
      const auto along_x = along(0, levels_[level].width),
                 along_y = along(1, levels_[level].height);
      for (int point = 0; point < points; ++point, ++index, offsets += 2)
        set(index, offsets, along_x, along_y);
    }
  }

  void list_taps() {
    const T scale = static_cast<T>(window_.offset_scale);
    std::fill(scale_x.begin(), scale_x.end(), scale);
    std::fill(scale_y.begin(), scale_y.end(), scale);
    offsets_.resize(2 * capacity);
    for (int64_t sample = 0; sample < capacity; ++sample) {
      const Window::Point reach = window_.reach(static_cast<int>(sample % per_query));
      reach_x_.push_back(Placement<T>::in_window(0, reach.x, scale).origin);
      reach_y_.push_back(Placement<T>::in_window(0, reach.y, scale).origin);
    }
  }

  // Nine taps fill vectors badly, so they are only copied here, and placed a block at a time.
  void collect_taps(int64_t image, int64_t head, int64_t query, const T* offsets, const T* weights,
                    int64_t first) {
    const int pixel = static_cast<int>(query), width = window_.output_width;
    const Window::Point centre = window_.centre(pixel / width, pixel % width);
    // Most samples fall within a few rows, so those further down are about to be read.
    const int64_t below = (centre.y + int64_t{6}) * levels_[0].width + centre.x;
    prefetch_run(p_.value.at<T>(image, below, head), p_.value.size[3]);
    for_each_vector<T>(2 * per_query, [&](int64_t at, auto lanes) {
      store(&offsets_[2 * first + at], load(offsets + at, lanes), lanes);
    });
    for_each_vector<T>(per_query, [&](int64_t at, auto lanes) {
      store(&weight[first + at], load(weights + at, lanes), lanes);
      store(&x_[first + at], Vec<T>{} + static_cast<T>(centre.x), lanes);
      store(&y_[first + at], Vec<T>{} + static_cast<T>(centre.y), lanes);
    });
  }

  void place_taps() {
    const T scale = static_cast<T>(window_.offset_scale);
    const int64_t samples = round_up(count, kLanes<T>);
#pragma omp simd
    for (int64_t i = 0; i < samples; ++i) {
      x_[i] = Placement<T>{x_[i] + reach_x_[i], scale}.position(offsets_[2 * i]);
      y_[i] = Placement<T>{y_[i] + reach_y_[i], scale}.position(offsets_[2 * i + 1]);
    }
  }

  void softmax(const T* logits, T* weights) const {
    T largest = logits[0], total = 0;
    for (int64_t sample = 1; sample < per_query; ++sample) largest = max(largest, logits[sample]);
    for_each_vector<T>(per_query, [&](int64_t at, auto lanes) {
      store(weights + at, exp(load(logits + at, lanes) - largest), lanes);
      total += reduce_sum(load(weights + at, lanes));
    });
    for_each_vector<T>(per_query, [&](int64_t at, auto lanes) {
      store(weights + at, load(weights + at, lanes) / total, lanes);
    });
  }

  const DeformAttnParams& p_;
  const Window& window_;
  DeformAttnParams::Level levels_[kMaxLevels];
  std::vector<Int> height_, width_, start_;
  std::vector<T> y_, x_;
  std::vector<T> offsets_, reach_y_, reach_x_;  // With a window. The reach is scaled.
  // (vector of samples, corner, lane)
  Scratch<Int> pixels_;
  Scratch<T> shares_;
};

}  // namespace unihead::cpu
