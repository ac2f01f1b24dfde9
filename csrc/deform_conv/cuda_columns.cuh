// A bounded part of the convolution's column matrix, whose products with the weights go to cuBLAS.
//
// A part is `tokens` output pixels of each of `images` images. Its `columns` are contiguous
// (groups, images · tokens, taps, channels of a group). A plane is one image's samples of one
// offset group, numbered token by token and tap by tap.
#pragma once

#include <algorithm>

#include "cuda/gather.cuh"
#include "deform_conv/params.h"

namespace unihead::gpu {

// A value-initialised sample is padding: it has no corners, and no row.
struct ConvSample {
  bool exists;
  int token;  // Of its output pixel.
  int index;  // Among the pixel's taps of all offset groups, as `mask` counts them.
  int row;    // Of `columns`, with its second and third axes as one.
  float mask;
  Bilinear<float> position;
  Cell cell;
};

struct Plane {
  int64_t image;
  int group;  // Offset group.
};

struct ColumnPart {
  UNIHEAD_KEYWORDS(
    DeformConvParams conv;
    Tensor<4> columns;
    int64_t first_image;
    int images, first_token, tokens;
  )

  UNIHEAD_INLINE int planes() const { return images * conv.offset_groups; }
  UNIHEAD_INLINE int samples() const { return tokens * conv.taps(); }
  UNIHEAD_INLINE int plane_channels() const {
    return static_cast<int>(conv.input.size[2]) / conv.offset_groups;
  }

  __device__ __forceinline__ Plane plane(int index) const {
    return {first_image + index / conv.offset_groups, index % conv.offset_groups};
  }

  template <class Coordinate>
  __device__ __forceinline__ ConvSample locate(const Plane& plane, int sample) const {
    const int token = first_token + sample / conv.taps(), tap = sample % conv.taps();
    const int index = plane.group * conv.taps() + tap;
    const auto offsets = Axis<const Coordinate>::of(conv.offset, 2, plane.image, token);
    const float dy = to_float(*offsets.at(2 * index)), dx = to_float(*offsets.at(2 * index + 1));
    const float mask =
        conv.mask ? to_float(*conv.mask.at<Coordinate>(plane.image, token, index)) : 1;
    const int level = conv.output_levels.level_of(token), width = conv.output_levels.width[level];
    const int pixel = token - static_cast<int>(conv.output_levels.start[level]);
    const Bilinear<float> position = conv.sample(level, pixel / width, pixel % width, tap, dy, dx);
    return {.exists = true,
            .token = token,
            .index = index,
            .row = static_cast<int>(plane.image - first_image) * samples() + sample,
            .mask = mask,
            .position = position,
            .cell = Cell::of(position, static_cast<int>(conv.input_levels.start[level]),
                             conv.input_levels.width[level])};
  }

  template <class T>
  __device__ __forceinline__ Axis<const T> input_rows(int64_t image, int channel) const {
    return Axis<const T>::of(conv.input, 1, image).beside(channel);
  }

  template <class T>
  __device__ __forceinline__ Axis<T> column_rows(int channel) const {
    const int width = static_cast<int>(columns.size[3]);
    const int group = conv.groups == 1 ? 0 : channel / width;
    return Axis<T>::of(columns, 2, group).beside(channel - group * width);
  }

  // Whether wide chunks are aligned, and each stays within one group of either kind.
  bool is_wide() const {
    return has_wide_rows(conv.input) && has_wide_rows(columns) &&
           plane_channels() * element_bytes(columns.dtype) % kChunkBytes == 0;
  }

  void require_indexable() const {
    gpu::require_indexable(conv.input_levels, std::max(conv.input.size[1], conv.offset.size[1]));
  }
};

}  // namespace unihead::gpu
