// The tile of the tensor-core convolution: its shape, its shared memory, its pixels and its steps.
// cuda_forward.cu describes the kernel.
#pragma once

#include "cuda/gather.cuh"
#include "deform_conv/params.h"

namespace unihead::gpu {

inline constexpr int kDepth = 64;                            // Channels in a step.
inline constexpr int kChunk = 8;                             // Channels in 16 bytes.
inline constexpr int kRowChunks = kDepth / kChunk;           // Also the lanes that share a row.
inline constexpr int kRowsPerWarp = kWarpSize / kRowChunks;  // In one gather or copy instruction.

template <int Pixels, int Outputs, int WarpRows, int WarpColumns, int WeightStages>
struct Tile {
  static constexpr int kPixels = Pixels, kOutputs = Outputs, kWeightStages = WeightStages;
  static constexpr int kWarpColumns = WarpColumns, kThreads = WarpRows * WarpColumns * kWarpSize;
  static constexpr int kWarpPixels = Pixels / WarpRows, kWarpOutputs = Outputs / WarpColumns;
  static constexpr int kGathers = Pixels * kRowChunks / kThreads;  // Of a thread, in a step.
  static constexpr int kMinBlocks = Outputs > 128 ? 1 : 2;
};

template <class T, int kRows>
struct SwizzledRows {
  alignas(128) T values[kRows][kDepth];

  __device__ __forceinline__ T* chunk(int row, int index) {
    return &values[row][(index ^ (row & 7)) * kChunk];
  }
};

template <class T, class Tile>
struct Storage {
  union {
    struct {
      SwizzledRows<T, Tile::kPixels> samples[2];
      SwizzledRows<T, Tile::kOutputs> weights[Tile::kWeightStages];
    } operands;
    // Padded against bank conflicts.
    alignas(16) T results[Tile::kPixels][Tile::kOutputs + kChunk];
  };
  // Of one step. A warp writes and reads only those of the pixels that it gathers.
  Shares shares[Tile::kPixels];
  Cell cells[Tile::kPixels];
};

struct Gemm {
  DeformConvForwardParams conv;
  int group_channels;  // Of an offset group.
  int steps;
  unsigned pixel_tiles, output_tiles;
  bool wide_output;
};

// Counts through the steps without dividing. Past the last, `group` is out of range.
struct Step {
  int tap = 0, channel = 0, group = 0;  // `channel` is within the offset group.

  __device__ __forceinline__ void advance(const Gemm& gemm) {
    const bool next_channels = ++tap == gemm.conv.taps();
    tap = next_channels ? 0 : tap;
    channel += next_channels ? kDepth : 0;
    const bool next_group = channel >= gemm.group_channels;
    channel = next_group ? 0 : channel;
    group += next_group;
  }

  // This thread's first input channel, or -1 if it has none.
  __device__ __forceinline__ int own_channel(const Gemm& gemm) const {
    const int own = channel + threadIdx.x % kRowChunks * kChunk;
    const bool exists = own < gemm.group_channels && group < gemm.conv.offset_groups;
    return exists ? group * gemm.group_channels + own : -1;
  }
};

struct OutputPixel {
  int level, row, column;
  int token;  // -1 past the end of the image.

  __device__ __forceinline__ static OutputPixel at(const Levels& levels, int index) {
    if (index >= levels.start[levels.count]) return {0, 0, 0, -1};
    const int level = levels.level_of(index), width = levels.width[level];
    const int start = static_cast<int>(levels.start[level]);
    const Pixel pixel = in_patch_order<8, 16>(index - start, levels.height[level], width);
    return {level, pixel.row, pixel.column, start + pixel.row * width + pixel.column};
  }
};

}  // namespace unihead::gpu
