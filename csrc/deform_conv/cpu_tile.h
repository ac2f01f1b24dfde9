// What the CPU kernels share: a tile of output pixels, and its samples.
//
// It takes 16 pixels at a time, whose taps all read one small neighbourhood. Their positions are
// worked out first, with vectors over the pixels. Their samples are then read with vectors over the
// channels, so the loads of many can overlap.
#pragma once

#include <array>
#include <numeric>

#include "cpu/matmul.h"
#include "deform_conv/cpu_planes.h"

namespace unihead::cpu {

inline constexpr int kTilePixels = 16 * kTileRows;  // Also in ops/deform_conv/cpu.py.
// A tile's rows lie this far apart. The odd number of cache lines spreads them over the L1 sets.
inline constexpr int kTileStride = kMaxSlabDepth + 32;

inline constexpr int kStripPixels = 16, kMaxStripSamples = kMaxSlabTaps * kStripPixels;

// The samples of one slab for a strip of a tile's pixels, as (tap, kStripPixels).
template <class T>
struct Strip {
  using Int = Lane<IntVec<T>>;

  int first, pixels, taps;  // `first` counts from the tile's first pixel.
  // Where the left corners lie in a plane. Both are zero off the map.
  alignas(64) Int top[kMaxStripSamples], bottom[kMaxStripSamples];
  alignas(64) T share[kCorners][kMaxStripSamples];  // The mask times each corner's weight.
  alignas(64) T down[kMaxStripSamples], right[kMaxStripSamples], gain[kMaxStripSamples];

  // Calls body(sample, its place in `tile`), which has a row of kTileStride for each pixel.
  template <class U, class Body>
  UNIHEAD_INLINE void for_each_sample(U* tile, int64_t channels, Body body) const {
    const int64_t rows = pixels, end = taps * kStripPixels;
    U* row = tile + first * kTileStride;
    for (int64_t pixel = 0; pixel < rows; ++pixel, row += kTileStride) {
      U* place = row;
      for (int64_t at = pixel; at < end; at += kStripPixels, place += channels) body(at, place);
    }
  }

  template <class Vectors, class U>
  UNIHEAD_INLINE std::array<U*, kCorners> corners(int64_t sample, Vectors vectors, U* plane) const {
    const int64_t width = vectors.width();
    U *upper = plane + top[sample] * width, *lower = plane + bottom[sample] * width;
    return {upper, upper + width, lower, lower + width};
  }

  UNIHEAD_INLINE std::array<T, kCorners> shares(int64_t sample) const {
    return {share[0][sample], share[1][sample], share[2][sample], share[3][sample]};
  }

  // Writes the masked samples. Where one ends within a vector, the next overwrites the rest.
  template <class Vectors>
  __attribute__((flatten, noinline)) void gather(Vectors vectors, const T* plane, T* tile) const {
    using V = typename Vectors::V;
    for_each_sample(tile, vectors.channels, [&](int64_t sample, T* to) {
      const auto from = corners(sample, vectors, plane);
      const auto factors = shares(sample);
      vectors.for_each([&](int64_t at) {
        V sum = factors[0] * load_as<V>(from[0] + at);
        unroll<kCorners - 1>([&](auto c) { sum += factors[c + 1] * load_as<V>(from[c + 1] + at); });
        store_as(to + at, sum);
      });
    });
  }
};

// Up to kTilePixels consecutive output pixels of one image, which may span levels.
template <class T>
class PixelTile {
 public:
  PixelTile(const DeformConvParams& p, const Planes<T>& planes)
      : p_(p), planes_(planes), copies_(3 * planes.slab_taps * kTilePixels) {}

  void move_to(int64_t image, Range pixels) {
    image_ = image, pixels_ = pixels;
    const Levels& levels = p_.output_levels;
    for (int64_t first = 0, count; first < pixels.size(); first += count) {  // A row at a time.
      const int level = levels.level_of(pixels.begin + first), columns = levels.width[level];
      const int cell = static_cast<int>(pixels.begin + first - levels.start[level]);
      count = std::min<int64_t>(pixels.size() - first, columns - cell % columns);
      std::iota(column_ + first, column_ + first + count, cell % columns);
      std::fill_n(row_ + first, count, cell / columns);
      std::fill_n(height_ + first, count, p_.input_levels.height[level]);
      std::fill_n(width_ + first, count, p_.input_levels.width[level]);
      std::fill_n(origin_ + first, count, planes_.origin(level));
    }
    std::fill(height_ + pixels.size(), height_ + kTilePixels, -1);  // Spare lanes are off the map.
  }

  // Calls body(strip, PixelVectors) for each strip of the tile.
  template <class Body>
  void for_each_strip(const Slab& slab, Body body) {
    const int64_t first = slab.plane / planes_.per_offset_group * p_.taps() + slab.taps.begin;
    const int64_t taps = strip_.taps = slab.taps.size(), end = first + taps;
    const auto offsets = rows_of(p_.offset, {2 * first, 2 * end}, copies_.data());
    const auto masks = rows_of(p_.mask, {first, end}, &copies_[2 * taps * kTilePixels]);
    for (int index = 0; index < taps; ++index) {
      tap_y_[index] = p_.tap_y(0, slab.taps.begin + index);
      tap_x_[index] = p_.tap_x(0, slab.taps.begin + index);
    }
    with_pixel_vectors<T>(planes_.width, slab.channels.size(), [&](auto vectors) {
      for (strip_.first = 0; strip_.first < pixels_.size(); strip_.first += kStripPixels) {
        strip_.pixels = std::min<int64_t>(kStripPixels, pixels_.size() - strip_.first);
        if (strip_.pixels == kStripPixels) {
          place(offsets, masks, std::integral_constant<int, kStripPixels>{});
        } else {
          place(offsets, masks, strip_.pixels);
        }
        if (slab.taps.begin == 0) prefetch_below(slab.plane);
        prefetch_next(p_.offset, {2 * first, 2 * end});
        if (p_.mask) prefetch_next(p_.mask, {first, end});
        body(std::as_const(strip_), vectors);
      }
    });
  }

  // The current strip's place in the next tile. The processor cannot follow so many short runs.
  void prefetch_next(const Tensor<3>& map, Range channels) const {
    const int64_t first = pixels_.end + strip_.first;
    TokenWindow{map, image_, {first, first + kStripPixels}, channels}.prefetch();
  }

  // Writes a slab's samples, a pixel to each row of kTileStride.
  void gather(const Slab& slab, T* tile) {
    const T* plane = planes_.data(image_, slab.plane);
    for_each_strip(
        slab, [&](const Strip<T>& strip, auto vectors) { strip.gather(vectors, plane, tile); });
  }

 private:
  using Int = Lane<IntVec<T>>;

  // Most samples fall within a few rows, so those further down are about to be read.
  void prefetch_below(int64_t plane) const {
    constexpr int64_t kRows = 6;
    const int at = strip_.first;
    const int64_t row = row_[at] * int64_t{p_.stride_h} + kRows;
    const int64_t pixel = origin_[at] + row * (width_[at] + 1) + column_[at] * int64_t{p_.stride_w};
    prefetch_run(planes_.data(image_, plane) + pixel * planes_.width, kStripPixels * planes_.width);
  }

  // The tile's values in some channels of the offset or the mask, as a row for each channel.
  Strided<const T> rows_of(const Tensor<3>& map, Range channels, T* copy) const {
    if (!map) return {};
    if (map.stride[1] == 1 && map.dtype != DType::bfloat16) {
      return {map.at<T>(image_, pixels_.begin, channels.begin), map.stride[2], 1};
    }
    TokenWindow{map, image_, pixels_, channels}.read<T>({copy, 1, kTilePixels});
    return {copy, kTilePixels, 1};
  }

  template <class Count>
  __attribute__((flatten, noinline)) void place(Strided<const T> offsets, Strided<const T> masks,
                                                Count pixels) {
    const int taps = strip_.taps;
    for (int lane = 0; lane < kStripPixels; lane += kLanes<T>) {
      const int pixel = strip_.first + lane;
      const int lanes =
          pixels == kStripPixels ? kLanes<T> : std::clamp(pixels - lane, 0, kLanes<T>);
      const auto read = [&](Strided<const T> rows, int index) {
        return load(rows.row(index) + pixel, lanes);
      };
      const IntVec<T> row = load(row_ + pixel) * p_.stride_h, height = load(height_ + pixel);
      const IntVec<T> column = load(column_ + pixel) * p_.stride_w, width = load(width_ + pixel);
      const IntVec<T> origin = load(origin_ + pixel), pitch = width + 1;
      for (int tap = 0; tap < taps; ++tap) {
        const BilinearCell<Vec<T>, IntVec<T>> cell(
            convert_number<Vec<T>>(row + tap_y_[tap]) + read(offsets, 2 * tap),
            convert_number<Vec<T>>(column + tap_x_[tap]) + read(offsets, 2 * tap + 1), height,
            width);
        const Vec<T> gain = masks.data ? read(masks, tap) : broadcast(T(1));
        const IntVec<T> top = origin + cell.row * pitch + cell.column;
        const int at = tap * kStripPixels + lane;
        store(strip_.top + at, top & cell.on_map);
        store(strip_.bottom + at, (top + pitch) & cell.on_map);
        unroll<kCorners>([&](auto c) { store(strip_.share[c] + at, gain * cell.weight(c)); });
        store(strip_.down + at, cell.down);
        store(strip_.right + at, cell.right);
        store(strip_.gain + at, gain);
      }
    }
  }

  const DeformConvParams& p_;
  const Planes<T>& planes_;
  Scratch<T> copies_;
  int64_t image_ = 0;
  Range pixels_{};
  alignas(64) Int row_[kTilePixels] = {}, column_[kTilePixels] = {};
  // Of the pixel's input level.
  alignas(64) Int height_[kTilePixels] = {}, width_[kTilePixels] = {}, origin_[kTilePixels] = {};
  Int tap_y_[kMaxSlabTaps], tap_x_[kMaxSlabTaps];
  Strip<T> strip_;
};

}  // namespace unihead::cpu
