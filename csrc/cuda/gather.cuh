// Bilinear samples of a channels-last map, in the compact form that lanes pass to each other.
#pragma once

#include "common/bilinear.h"
#include "cuda/team.cuh"

namespace unihead::gpu {

inline constexpr int kMaxTokens = 1 << 30;  // In one image. Addresses are 64-bit.
inline constexpr int kMaxWidth = 1 << 27;

inline void require_indexable(const Levels& levels, int64_t tokens) {
  require(tokens <= kMaxTokens, "an image may have at most 2^30 pixels");
  for (int level = 0; level < levels.count; ++level) {
    require(levels.width[level] <= kMaxWidth, "a map may be at most 2^27 pixels wide");
  }
}

// The 2×2 pixels around a sample. A value-initialised cell has no corners.
struct alignas(8) Cell {
  int first;       // The token of the top left corner, counted even if that is off the map.
  uint32_t shape;  // The map's width, above one bit for each corner that is on the map.

  __device__ __forceinline__ static Cell of(const Bilinear<float>& sample, int start, int width) {
    Cell cell = {0, static_cast<uint32_t>(width) << kCorners};
    int first = 0;
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      const bool on_map = sample.pixel[corner] != kOffMap;
      first = on_map ? sample.pixel[corner] - cell.token(corner) : first;
      cell.shape |= uint32_t{on_map} << corner;
    }
    cell.first = start + first;
    return cell;
  }

  __device__ __forceinline__ bool has(int corner) const { return shape & (1 << corner); }
  __device__ __forceinline__ bool is_empty() const { return shape % (1 << kCorners) == 0; }
  __device__ __forceinline__ int width() const { return shape >> kCorners; }
  __device__ __forceinline__ int token(int corner) const {
    return first + (corner & 2 ? width() : 0) + (corner & 1);
  }

  // The token of the first corner that is on the map.
  __device__ __forceinline__ int anchor() const {
    return has(0) ? token(0) : has(1) ? token(1) : has(2) ? token(2) : token(3);
  }

  __device__ __forceinline__ Cell from(int owner, const Team& team) const {
    return {team.from(owner, first), team.from(owner, shape)};
  }
};

// Each corner's share of a sample, with the mask or attention weight folded in.
struct alignas(16) Shares {
  float of[kCorners];

  __device__ __forceinline__ static Shares scaled(const Bilinear<float>& sample, float scale) {
    return {{sample.weight(0) * scale, sample.weight(1) * scale, sample.weight(2) * scale,
             sample.weight(3) * scale}};
  }

  __device__ __forceinline__ Shares from(int owner, const Team& team) const {
    return {{team.from(owner, of[0]), team.from(owner, of[1]), team.from(owner, of[2]),
             team.from(owner, of[3])}};
  }
};

// One chunk of channels at each corner of a cell. Corners off the map are zero.
template <class Chunk>
struct Corners {
  Chunk at[kCorners];

  __device__ __forceinline__ static Corners gather(const Axis<const typename Chunk::Element>& rows,
                                                   const Cell& cell, bool wanted) {
    const uint32_t visible = wanted ? cell.shape : 0;
    Corners corners;
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      corners.at[corner] = Chunk::load(rows.at(cell.token(corner)), visible & (1 << corner));
    }
    return corners;
  }

  __device__ __forceinline__ void add_to(float (&sums)[Chunk::kSize], const Shares& shares) const {
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) sums[i] += shares.of[corner] * at[corner][i];
    }
  }

  __device__ __forceinline__ void blend_into(typename Chunk::Element* to,
                                             const Shares& shares) const {
    float sums[Chunk::kSize] = {};
    add_to(sums, shares);
    Chunk::store(to, sums);
  }

  __device__ __forceinline__ void dot_each(const Chunk& other, float (&dots)[kCorners]) const {
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) dots[corner] = dot(at[corner], other);
  }
};

struct Pixel {
  int row, column;
};

// The pixel at `index` when a map is walked patch by patch, so that a run of indices samples a
// small area and its gathers hit in L1. Patches at the edges shrink, so no index is wasted.
template <int kPatchHeight, int kPatchWidth>
__device__ __forceinline__ Pixel in_patch_order(int index, int height, int width) {
  const int top = index / (kPatchHeight * width) * kPatchHeight;
  const int rows = min(kPatchHeight, height - top);
  const int in_strip = index - top * width;
  const int left = in_strip / (kPatchWidth * rows) * kPatchWidth;
  const int columns = min(kPatchWidth, width - left);
  const int in_patch = in_strip - left * rows;
  return {top + in_patch / columns, left + in_patch % columns};
}

}  // namespace unihead::gpu
