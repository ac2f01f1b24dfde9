// What the CPU kernels share: one head's pixels, and the samples of a few queries.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/copy.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "deform_attn/params.h"

namespace unihead::cpu {

// One head's channels of each pixel of one image, in `value` or its gradient.
//
// In the tensor, the other heads lie between them, so they map to a fraction of the cache's sets.
// When each pixel is visited often, working on a dense copy is faster.
template <class T>
class HeadPixels {
 public:
  HeadPixels(const Tensor<4>& tensor, int64_t samples)
      : tensor_(tensor),
        pixels_(tensor.size[1]),
        head_size_(tensor.size[3]),
        copies_(copies(tensor, samples)),
        stride_(copies_ ? head_size_ : tensor.stride[1]),
        copy_(copies_ ? pixels_ * head_size_ : 0),
        off_map_(head_size_) {}

  static bool copies(const Tensor<4>& tensor, int64_t samples) {
    return samples >= 2 * tensor.size[1] && tensor.stride[1] != tensor.size[3];
  }

  void read(int64_t image, int64_t head) {
    if (!select(image, head) || !copies_) return;
    copy_matrix<T>(pixels_, head_size_, {home_, tensor_.stride[1], 1}, {data(), stride_, 1});
  }

  // Starts a copy at zero. Without one, the tensor itself must already be zero.
  void clear(int64_t image, int64_t head) {
    select(image, head);
    if (copies_) std::fill_n(data(), pixels_ * head_size_, T(0));
  }

  void write_back() const {
    if (!copies_) return;
    copy_matrix<T>(pixels_, head_size_, {data(), stride_, 1}, {home_, tensor_.stride[1], 1});
  }

  T* data() const { return copies_ ? copy_.data() : home_; }
  int64_t stride() const { return stride_; }
  // Stands in for a corner off the map: zeros to read, or a place for what is added to be lost.
  T* off_map() { return off_map_.data(); }

  // Returns whether that is a change. It leaves a copy as it is.
  bool select(int64_t image, int64_t head) {
    return std::exchange(home_, tensor_.at<T>(image, 0, head)) != tensor_.at<T>(image, 0, head);
  }

 private:
  const Tensor<4>& tensor_;
  const int64_t pixels_, head_size_;
  const bool copies_;
  const int64_t stride_;
  Scratch<T> copy_;
  std::vector<T> off_map_;
  T* home_ = nullptr;
};

// The samples of a few queries of one head. They are kept as parallel arrays, so that their
// positions and corners are worked out a vector at a time.
template <class T>
class SampleBlock {
 public:
  using Ints = IntVec<T>;
  using Int = Lane<Ints>;
  // Clang would work out pointers one lane at a time, and a plain integer could alias the sizes.
  enum class Address : intptr_t {};

  SampleBlock(const DeformAttnParams& p, const Window& window)
      : per_query(p.weights.size[3]),
        max_queries(std::max<int64_t>(1, 128 / per_query)),
        capacity(round_up(max_queries * per_query, kLanes<T>)),
        weight(capacity),
        scale_y(capacity),
        scale_x(capacity),
        bilinear(capacity / kLanes<T>),
        p_(p),
        window_(window),
        y_(capacity),
        x_(capacity),
        corners_(kCorners * capacity),
        shares_(kCorners * capacity) {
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
        collect_taps(first_query + query, locations, weights, query * per_query);
      } else if (p_.reference) {
        place_around_reference(image, first_query + query, locations, query * per_query);
        softmax(weights, &weight[query * per_query]);
      } else {
        place_absolute(locations, weights, query * per_query);
      }
    }
    count = queries * per_query;
    if (window_) place_taps();
    for (int64_t at = 0; at < count; at += kLanes<T>) {
      const Bilinear<Vec<T>, Ints> samples(load(&y_[at]), load(&x_[at]), load(&height_[at]),
                                           load(&width_[at]));
      bilinear[at / kLanes<T>] = samples;
      unroll<kCorners>([&](auto c) {
        store(&shares_[c * capacity + at], load(&weight[at]) * samples.weight(c));
      });
    }
  }

  // Makes `corner` point into these pixels.
  void aim_at(HeadPixels<T>& pixels) {
    const auto data = std::bit_cast<intptr_t>(pixels.data());
    const auto off_map = std::bit_cast<intptr_t>(pixels.off_map());
    const int64_t stride = pixels.stride() * sizeof(T), samples = count;
    for (int64_t at = 0; at < samples; at += kLanes<T>) {
      for (int c = 0; c < kCorners; ++c) {
        const auto indices =
            std::bit_cast<std::array<Int, kLanes<T>>>(bilinear[at / kLanes<T>].pixel[c]);
        const int64_t* start = &start_[at];
        Address* to = &corners_[c * capacity + at];
#pragma omp simd
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          const int64_t pixel = indices[lane], offset = (start[lane] + pixel) * stride;
          to[lane] = Address{pixel == kOffMap ? off_map : data + offset};
        }
      }
    }
  }

  T* corner(int64_t sample, int corner) const {
    return std::bit_cast<T*>(corners_[corner * capacity + sample]);
  }
  // The sample's weight times the corner's.
  T share(int64_t sample, int corner) const { return shares_[corner * capacity + sample]; }

  const int64_t per_query, max_queries, capacity;
  int64_t count = 0;
  std::vector<T> weight;
  std::vector<T> scale_y, scale_x;  // A position's derivative with respect to its location.
  Scratch<Bilinear<Vec<T>, Ints>> bilinear;

 private:
  static void prefetch_run(const T* first, int64_t count) {
    for (int64_t at = 0; at < count; at += 64 / sizeof(T)) prefetch(first + at);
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
  void collect_taps(int64_t query, const T* offsets, const T* weights, int64_t first) {
    const int pixel = static_cast<int>(query), width = window_.output_width;
    const Window::Point centre = window_.centre(pixel / width, pixel % width);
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
  std::vector<Int> height_, width_;
  std::vector<int64_t> start_;
  std::vector<T> y_, x_;
  std::vector<T> offsets_, reach_y_, reach_x_;  // With a window. The reach is scaled.
  Scratch<Address> corners_;
  Scratch<T> shares_;
};

}  // namespace unihead::cpu
