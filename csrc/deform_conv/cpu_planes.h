// The input as the CPU kernels read it: planes of a few channels of one offset group.
//
// A plane is dense, so a narrow group's neighbourhood fits the first-level cache. Each level has a
// border of zeros, which neighbouring rows share. So a sample is two pairs of adjacent pixels, and
// needs no test. One that is off the map reads the plane's first two pixels.
#pragma once

#include <limits>

#include "cpu/copy.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"
#include "deform_conv/params.h"

namespace unihead::cpu {

struct PlaneParams {
  UNIHEAD_KEYWORDS(
    // (batch, planes, pixels with borders, a plane's channels padded to 4, 8 or a multiple of 16)
    Tensor<4> planes;
    bool is_paired;  // Whether to multiply in bfloat16. Only with one group.
  )
};

inline constexpr int kMaxSlabDepth = 144, kMaxSlabTaps = 25;

// A slab is some taps of one plane. Its samples are one row of a matrix multiplication, tap by tap.
struct Slab {
  int64_t plane;
  Range channels, taps;
  int64_t first_row;  // Among those of all slabs, in order.

  int64_t depth() const { return taps.size() * channels.size(); }
};

template <class T>
class Planes {
 public:
  Planes(const DeformConvParams& p, const Tensor<4>& storage)
      : count(storage.size[1]),
        per_offset_group(count / p.offset_groups),
        width(storage.size[3]),
        p_(p),
        storage_(storage),
        offset_group_channels_(p.input.size[2] / p.offset_groups) {
    if (storage.size[2] > std::numeric_limits<int32_t>::max()) {
      throw std::length_error("the levels of one image have more than 2^31 pixels in all");
    }
    for (int level = 0; level < p.input_levels.count; ++level) {
      const int height = p.input_levels.height[level];
      start_[level + 1] = start_[level] + (height + 2) * pitch(level);
      first_row_[level + 1] = first_row_[level] + height;
    }
    // The taps of a grouped convolution would not be consecutive in any group's product.
    const int most = std::min<int64_t>(kMaxSlabTaps, kMaxSlabDepth / channels_of(0).size());
    const bool is_dense = p.groups == 1 && p.input.size[2] > 1;
    slab_taps = is_dense ? ceil_div(p.taps(), ceil_div(p.taps(), most)) : 1;
  }

  Range channels_of(int64_t plane) const {
    const int64_t first = plane / per_offset_group * offset_group_channels_;
    const Range own = Range::block(plane % per_offset_group, width, offset_group_channels_);
    return {first + own.begin, first + own.end};
  }

  template <class Body>
  void for_each_slab(int64_t plane, Body body) const {
    const Range channels = channels_of(plane);
    Range{0, p_.taps()}.for_each_block(slab_taps, [&](Range taps) {
      body(Slab{plane, channels, taps, channels.begin * p_.taps() + taps.begin * channels.size()});
    });
  }

  const T* data(int64_t image, int64_t plane) const { return storage_.at<T>(image, plane); }
  int64_t pitch(int level) const { return p_.input_levels.width[level] + 1; }
  // Where a level's first pixel lies.
  int64_t origin(int level) const { return start_[level] + pitch(level) + 1; }

  // One row of one level of one plane.
  struct Line {
    int64_t image, plane;
    int level;
    int64_t row;
    Range tokens, pixels;  // Its place in the input, and in the plane.
  };

  // Calls body(line) for all of them, on all threads.
  template <class Body>
  void for_each_line(const Context& context, Body body) const {
    const int64_t rows = first_row_[p_.input_levels.count];
    parallel_shares(context, storage_.size[0] * rows * count, [&](Range items) {
      for (int64_t item = items.begin; item < items.end; ++item) {
        const int64_t of_all = item / count % rows;
        int level = 0;
        while (of_all >= first_row_[level + 1]) ++level;
        const int64_t row = of_all - first_row_[level], columns = pitch(level) - 1;
        const int64_t token = p_.input_levels.start[level] + row * columns;
        const int64_t pixel = origin(level) + row * pitch(level);
        body(Line{item / count / rows,
                  item % count,
                  level,
                  row,
                  {token, token + columns},
                  {pixel, pixel + columns}});
      }
    });
  }

  void fill(const Context& context) const {
    for_each_line(context, [&](const Line& line) {
      const auto pixel = [&](int64_t at) { return storage_.at<T>(line.image, line.plane, at); };
      const Range channels = channels_of(line.plane), pixels = line.pixels;
      const bool is_last = line.row + 1 == p_.input_levels.height[line.level];
      const bool ends_plane = line.level + 1 == p_.input_levels.count;
      std::fill(pixel(line.row == 0 ? start_[line.level] : pixels.begin - 1),
                pixel(channels.size() < width ? pixels.end : pixels.begin), T{});
      if (is_last) std::fill(pixel(pixels.end), pixel(start_[line.level + 1] + ends_plane), T{});
      TokenWindow{p_.input, line.image, line.tokens, channels}.read<T>(
          {pixel(pixels.begin), width, 1});
    });
  }

  const int64_t count, per_offset_group, width;
  int slab_taps;

 private:
  const DeformConvParams& p_;
  const Tensor<4>& storage_;
  const int64_t offset_group_channels_;
  int64_t start_[kMaxLevels + 1] = {}, first_row_[kMaxLevels + 1] = {};
};

// How vectors cover one pixel of a plane. Width is 0 where it is not a constant.
template <class T, int Width>
struct PixelVectors {
  using V = typename VectorOf<T, Width ? std::min<int>(Width * sizeof(T), kVectorBytes)
                                       : kVectorBytes>::type;
  static constexpr int kStep = sizeof(V) / sizeof(T);

  int64_t any_width, channels;

  int64_t width() const { return Width ? Width : any_width; }

  // Calls body(first channel). The last vector may reach into the padding.
  template <class Body>
  UNIHEAD_INLINE void for_each(Body body) const {
    if constexpr (Width > 0) {
      unroll<Width / kStep>([&](auto index) { body(index * kStep); });
    } else {
      for (int64_t at = 0; at < channels; at += kStep) body(at);
    }
  }
};

// Calls body(PixelVectors). A narrow plane has too little work in a sample to pay for a loop.
template <class T, class Body>
void with_pixel_vectors(int64_t width, int64_t channels, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (width == 16) return body(PixelVectors<T, 16>{width, channels});
    if (width == 64 && channels == 64) return body(PixelVectors<T, 64>{width, channels});
  }
  if (width == 4) return body(PixelVectors<T, 4>{width, channels});
  if (width == 8) return body(PixelVectors<T, 8>{width, channels});
  body(PixelVectors<T, 0>{width, channels});
}

}  // namespace unihead::cpu
