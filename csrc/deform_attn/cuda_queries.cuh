// How the attention kernels share out queries, and where a query's samples lie.
//
// A team takes one head of one query, with a chunk of its channels in each lane. A block takes a
// run of queries, for as many neighbouring heads as fill a 128-byte cache line. When the queries
// are the pixels themselves, as in an encoder, the run is in patch order, so that its gathers hit
// in L1.
#pragma once

#include <algorithm>

#include "cuda/gather.cuh"
#include "deform_attn/params.h"

namespace unihead::gpu {

inline constexpr int kMaxQueryThreads = 512;

// The level table, checked, in shared memory.
struct LevelTable {
  struct alignas(16) Entry {
    int height, width, start, points;
  };

  Entry levels[kMaxLevels];
  bool queries_are_pixels;

  __device__ __forceinline__ static const LevelTable& load(const DeformAttnParams& attn) {
    LevelTable& table = shared_memory<LevelTable>();
    if (threadIdx.x < kWarpSize) {
      const int index = threadIdx.x;
      DeformAttnParams::Level level = {};
      if (index < attn.points.count) {
        level = attn.level(index);
        table.levels[index] = {level.height, level.width, static_cast<int>(level.start),
                               attn.points.value[index]};
      }
      int64_t pixels = level.height * level.width;
#pragma unroll
      for (int distance = 1; distance < kMaxLevels; distance *= 2) {
        pixels += __shfl_xor_sync(kWholeWarp, pixels, distance);
      }
      if (index == 0) table.queries_are_pixels = pixels == attn.weights.size[1];
    }
    __syncthreads();
    return table;
  }

  // The query at a place in the order of work.
  __device__ __forceinline__ int query_at(int place) const {
    if (!queries_are_pixels) return place;
    int start = 0;
    const Entry* level = levels;
    for (; place - start >= level->height * level->width; ++level) {
      start += level->height * level->width;
    }
    const Pixel pixel = in_patch_order<8, 8>(place - start, level->height, level->width);
    return start + pixel.row * level->width + pixel.column;
  }
};

struct QueryGrid {
  int threads, team_size;
  int block_heads, block_queries;
  unsigned head_tiles, query_tiles;

  static QueryGrid of(const DeformAttnParams& attn, int threads, int team_size) {
    const int64_t queries = attn.weights.size[1], heads = attn.weights.size[2];
    require_indexable(attn.levels, std::max(attn.value.size[1], queries));
    require(threads > 0 && threads % kWarpSize == 0 && threads <= kMaxQueryThreads,
            "an attention block has 1 to 16 whole warps");
    const int64_t head_bytes = attn.value.size[3] * element_bytes(attn.value.dtype);
    int block_heads = 1;
    while (2 * block_heads * head_bytes <= 128 && heads % (2 * block_heads) == 0 &&
           2 * block_heads * team_size <= kWarpSize) {
      block_heads *= 2;
    }
    const int block_queries = threads / team_size / block_heads;
    return {threads,
            team_size,
            block_heads,
            block_queries,
            static_cast<unsigned>(heads / block_heads),
            static_cast<unsigned>(ceil_div(queries, block_queries))};
  }

  Grid grid(const DeformAttnParams& attn) const {
    return {attn.weights.size[0] * query_tiles * head_tiles, threads, sizeof(LevelTable)};
  }
};

// A value-initialised sample is padding, with no corners and no weight.
struct AttnSample {
  int level;
  float x, y;              // In pixels.
  float scale_x, scale_y;  // Their derivatives by the entries of `locations`.
  float weight;
  Bilinear<float> position;
  Cell cell;
};

// One head of one query. A team past the last query repeats it, and writes nothing.
class Query {
 public:
  int64_t image;
  int index, head;
  bool exists;

  __device__ __forceinline__ Query(const DeformAttnParams& attn, const QueryGrid& grid,
                                   const Team& team)
      : attn_(attn), table_(LevelTable::load(attn)) {
    const unsigned tile = blockIdx.x / grid.head_tiles;
    const int queries = static_cast<int>(attn.weights.size[1]);
    const int place = tile % grid.query_tiles * grid.block_queries +
                      (team.index_in_block() >> (__ffs(grid.block_heads) - 1));
    image = tile / grid.query_tiles;
    head = blockIdx.x % grid.head_tiles * grid.block_heads +
           (team.index_in_block() & (grid.block_heads - 1));
    exists = place < queries;
    index = table_.query_at(min(place, queries - 1));
    first_location_ = attn.locations.offset(image, index, head);
    first_weight_ = attn.weights.offset(image, index, head);
    if (attn.reference) prepare_softmax(team);
  }

  __device__ __forceinline__ int samples() const { return static_cast<int>(attn_.weights.size[3]); }

  __device__ __forceinline__ float weight(int sample) const {
    return attn_.reference ? expf(raw_weight(sample) - largest_) * normaliser_ : raw_weight(sample);
  }

  __device__ __forceinline__ AttnSample locate(int sample) const {
    if (sample >= samples()) return {};
    const int64_t entry = first_location_ + sample * attn_.locations.stride[3];
    const uint32_t x_bits = load_bits(attn_.locations, entry);
    const uint32_t y_bits = load_bits(attn_.locations, entry + attn_.locations.stride[4]);
    const float sample_weight = weight(sample);

    int level_index = 0;
#pragma unroll 1
    for (int end = table_.levels[0].points; sample >= end;) {
      end += table_.levels[++level_index].points;
    }
    const LevelTable::Entry level = table_.levels[level_index];
    const Placement<float> across = placement(level_index, 0, level.width, level.points);
    const Placement<float> down = placement(level_index, 1, level.height, level.points);
    const float x = across.position(bits_to_float(x_bits, attn_.locations.dtype));
    const float y = down.position(bits_to_float(y_bits, attn_.locations.dtype));
    const Bilinear<float> position(y, x, level.height, level.width);
    return {level_index, x,
            y,           across.scale,
            down.scale,  sample_weight,
            position,    Cell::of(position, level.start, level.width)};
  }

  template <class T>
  __device__ __forceinline__ Rows<const T> values(int channel) const {
    return {attn_.value.at<T>(image, 0, head) + channel, attn_.value.stride[1]};
  }

 private:
  __device__ __forceinline__ float raw_weight(int sample) const {
    return load_float(attn_.weights, first_weight_ + sample * attn_.weights.stride[3]);
  }

  __device__ __forceinline__ void prepare_softmax(const Team& team) {
    float largest = -INFINITY, total = 0;
#pragma unroll 1
    for (int sample = team.lane; sample < samples(); sample += team.size) {
      largest = fmaxf(largest, raw_weight(sample));
    }
    largest_ = team.max(largest);
#pragma unroll 1
    for (int sample = team.lane; sample < samples(); sample += team.size) {
      total += expf(raw_weight(sample) - largest_);
    }
    normaliser_ = 1 / team.sum(total);
  }

  __device__ __forceinline__ Placement<float> placement(int level, int axis, int size,
                                                        int points) const {
    const Tensor<4>& reference = attn_.reference;
    if (!reference) return Placement<float>::absolute(size);
    const int64_t entry = reference.offset(image, index, level, axis);
    const float centre = load_float(reference, entry);
    if (reference.size[3] == 2) return Placement<float>::around_point(size, centre);
    const float side = load_float(reference, entry + 2 * reference.stride[3]);
    return Placement<float>::around_box(size, centre, side, points);
  }

  const DeformAttnParams& attn_;
  const LevelTable& table_;
  int64_t first_location_, first_weight_;
  float largest_ = 0, normaliser_ = 1;
};

}  // namespace unihead::gpu
