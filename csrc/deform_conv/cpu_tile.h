// What the CPU kernels share: a tile of output pixels, and its samples for one tap.
//
// Channels are contiguous, so a bilinear corner is one run of them, and a sample's position is
// worked out once for the whole run.
#pragma once

#include <algorithm>

#include "cpu/copy.h"
#include "cpu/matmul.h"
#include "cpu/range.h"
#include "cpu/simd.h"
#include "deform_conv/params.h"

namespace unihead::cpu {

inline constexpr int kTilePixels = 16 * kTileRows;
inline constexpr int kMaxBlockChannels = 128;
// A tile's rows lie this far apart. The odd number of cache lines spreads them over the L1 sets.
inline constexpr int kTileStride = kMaxBlockChannels + 16;

inline constexpr int kNarrow = 16;  // Also _NARROW in unihead_ops/ops/deform_conv/cpu.py.

struct ConvSizes {
  template <class Params>  // Of either pass.
  explicit ConvSizes(const Params& p)
      : batch(p.input.size[0]),
        pixels(p.offset.size[1]),
        channels(p.input.size[2]),
        group_channels(channels / p.groups),
        offset_group_channels(channels / p.offset_groups),
        outputs(p.weight.size[0]),
        group_outputs(outputs / p.groups),
        taps_at_once(p.groups == 1 && channels <= kNarrow && !is_depthwise() &&
                             p.weight.stride[1] == 1
                         ? kMaxBlockChannels / std::max<int64_t>(1, channels)
                         : 1) {}

  // Then a product by the weights goes channel by channel, and needs no matrix.
  bool is_depthwise() const { return group_channels == 1 && group_outputs == 1; }

  int64_t batch, pixels, channels, group_channels, offset_group_channels, outputs, group_outputs;
  // Few channels would make a poor product, so several taps then lie side by side in a tile.
  int64_t taps_at_once;
};

// c = a · b element by element, added to c if `accumulate`. Rows are contiguous. With a row stride
// of zero, one row of b serves all, or one row of c takes the sum.
template <class T>
void multiply_elements(int64_t rows, int64_t columns, Strided<const T> a, Strided<const T> b,
                       Strided<T> c, bool accumulate) {
  for (int64_t row = 0; row < rows; ++row) {
    T* to = c.data + row * c.row_stride;
    for_each_vector<T>(columns, [&](int64_t at, auto lanes) {
      const Vec<T> product = load(a.data + row * a.row_stride + at, lanes) *
                             load(b.data + row * b.row_stride + at, lanes);
      store(to + at, accumulate ? load(to + at, lanes) + product : product, lanes);
    });
  }
}

// Up to kTilePixels consecutive output pixels of one image, which may span levels.
template <class T>
class PixelTile {
 public:
  struct Sample {
    Bilinear<T> bilinear;
    T gain;
    int64_t level_start;
  };

  PixelTile(const DeformConvParams& p, int64_t image, Range pixels)
      : p_(p), image_(image), pixels_(pixels) {
    const Levels& levels = p.output_levels;
    int level = levels.level_of(pixels.begin);
    int row = static_cast<int>((pixels.begin - levels.start[level]) / levels.width[level]);
    int column = static_cast<int>((pixels.begin - levels.start[level]) % levels.width[level]);
    for (int index = 0; index < pixels.size(); ++index) {
      row_[index] = row, column_[index] = column;
      height_[index] = p.input_levels.height[level], width_[index] = p.input_levels.width[level];
      level_start_[index] = p.input_levels.start[level];
      if (++column < levels.width[level]) continue;
      column = 0;
      if (++row == levels.height[level]) row = 0, ++level;
    }
  }

  // Calls body(index in the tile, sample) for each pixel.
  template <class Body>
  UNIHEAD_INLINE void for_each_sample(int64_t offset_group, int tap, Body body) const {
    const int64_t channel = offset_group * p_.taps() + tap;
    const int count = static_cast<int>(pixels_.size());
    // Positions come first, a vector at a time, so that the loads of many samples can overlap.
    Int pixel[kCorners][kTilePixels];
    T down[kTilePixels], right[kTilePixels], gain[kTilePixels];
    for (int first = 0; first < count; first += kLanes<T>) {
      const int lanes = std::min(kLanes<T>, count - first);
      const Bilinear<Vec<T>, IntVec<T>> samples(
          convert_number<Vec<T>>(p_.tap_y(load(row_ + first), tap)) +
              read(p_.offset, 2 * channel, first, lanes),
          convert_number<Vec<T>>(p_.tap_x(load(column_ + first), tap)) +
              read(p_.offset, 2 * channel + 1, first, lanes),
          load(height_ + first), load(width_ + first));
      unroll<kCorners>([&](auto c) { store(pixel[c] + first, samples.pixel[c]); });
      store(down + first, samples.down);
      store(right + first, samples.right);
      store(gain + first, p_.mask ? read(p_.mask, channel, first, lanes) : broadcast(T(1)));
    }
    for (int index = 0; index < count; ++index) {
      Sample sample;
      unroll<kCorners>(
          [&](auto c) { sample.bilinear.pixel[c] = static_cast<int>(pixel[c][index]); });
      sample.bilinear.down = down[index], sample.bilinear.right = right[index];
      sample.gain = gain[index], sample.level_start = level_start_[index];
      body(index, sample);
    }
  }

  // Where a corner's channels start in `map`, or `off_map` for a corner that has none.
  template <class U>
  UNIHEAD_INLINE U* corner(const Tensor<3>& map, const Sample& sample, int corner, int64_t channel,
                           U* off_map) const {
    const int pixel = sample.bilinear.pixel[corner];
    return pixel == kOffMap ? off_map : map.at<T>(image_, sample.level_start + pixel) + channel;
  }

  // Writes one tap's masked samples of `channels`, a pixel to each row of kTileStride.
  void gather(int tap, Range channels, T* tile) const {
    channels.for_each_group(p_.input.size[2] / p_.offset_groups, [&](int64_t group, Range run) {
      T* first = tile + (run.begin - channels.begin);
      // A whole vector would mostly straddle two cache lines, for the sake of a few lanes.
      run.size() <= 4 ? gather_run<true>(tap, group, run, first)
                      : gather_run<false>(tap, group, run, first);
    });
  }

  // Several taps, side by side.
  void gather(Range taps, Range channels, T* tile) const {
    for (int64_t tap = taps.begin; tap < taps.end; ++tap) {
      gather(static_cast<int>(tap), channels, tile + (tap - taps.begin) * channels.size());
    }
  }

  alignas(64) static constexpr T kZeros[kMaxBlockChannels] = {};

 private:
  using Int = Lane<IntVec<T>>;

  template <bool Scalar>
  __attribute__((flatten)) void gather_run(int tap, int64_t group, Range run, T* tile) const {
    const Tensor<3> input = p_.input;  // A copy, which the stores cannot be thought to change.
    for_each_sample(group, tap, [&](int index, const Sample& sample) {
      const T* from[kCorners];
      T share[kCorners];
      unroll<kCorners>([&](auto c) {
        from[c] = corner(input, sample, c, run.begin, kZeros);
        share[c] = sample.gain * sample.bilinear.weight(c);
      });
      const auto blend = [&](auto read) {
        auto sum = share[0] * read(from[0]);
        unroll<kCorners - 1>([&](auto c) { sum += share[c + 1] * read(from[c + 1]); });
        return sum;
      };
      T* to = tile + index * kTileStride;
      if constexpr (Scalar) {
        unroll<4>([&](auto at) {
          if (at < run.size()) to[at] = blend([&](const T* x) { return x[at]; });
        });
      } else {
        for_each_vector<T>(run.size(), [&](int64_t at, auto lanes) {
          store(to + at, blend([&](const T* x) { return load(x + at, lanes); }), lanes);
        });
      }
    });
  }

  // The pixels' values in one channel of `offset` or `mask`, from the tile's pixel `first` on.
  UNIHEAD_INLINE Vec<T> read(const Tensor<3>& map, int64_t channel, int first, int lanes) const {
    const T* from = map.at<T>(image_, pixels_.begin + first, channel);
    if (map.stride[1] == 1) return load(from, lanes);
    Vec<T> values;
    unroll<kLanes<T>>([&](auto lane) {
      values[int{lane}] = from[std::min<int>(lane, lanes - 1) * map.stride[1]];
    });
    return values;
  }

  const DeformConvParams& p_;
  int64_t image_;
  Range pixels_;
  Int row_[kTilePixels] = {}, column_[kTilePixels] = {};
  Int height_[kTilePixels] = {}, width_[kTilePixels] = {};  // Of the pixel's input level.
  int64_t level_start_[kTilePixels];
};

}  // namespace unihead::cpu
