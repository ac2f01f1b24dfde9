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

  static constexpr int kListed = 64;  // More samples than models have.

  Entry levels[kMaxLevels];
  uint8_t listed_levels[kListed];  // Of the first samples.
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
    // From the far end of the block, since the first warp is busy.
    for (int sample = blockDim.x - 1 - threadIdx.x; sample < kListed; sample += blockDim.x) {
      table.listed_levels[sample] = static_cast<uint8_t>(search(attn.points, sample));
    }
    __syncthreads();
    return table;
  }

  __device__ __forceinline__ static int search(const PerLevel& points, int sample) {
    int level = 0;
#pragma unroll 1
    for (; level + 1 < points.count && sample >= points.value[level]; ++level) {
      sample -= points.value[level];
    }
    return level;
  }

  __device__ __forceinline__ int level_of(const PerLevel& points, int sample) const {
    return sample < kListed ? listed_levels[sample] : search(points, sample);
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
struct Query {
  int64_t image;
  int index, head;
  bool exists;

  __device__ __forceinline__ Query(const DeformAttnParams& attn, const QueryGrid& grid,
                                   const LevelTable& table, const Team& team) {
    const unsigned tile = blockIdx.x / grid.head_tiles;
    const int queries = static_cast<int>(attn.weights.size[1]);
    const int place = tile % grid.query_tiles * grid.block_queries +
                      (team.index_in_block() >> (__ffs(grid.block_heads) - 1));
    image = tile / grid.query_tiles;
    head = blockIdx.x % grid.head_tiles * grid.block_heads +
           (team.index_in_block() & (grid.block_heads - 1));
    exists = place < queries;
    index = table.query_at(min(place, queries - 1));
  }

  // This query's entries of a (batch, queries, heads, samples) tensor, and its pairs of one
  // (batch, queries, heads, samples, 2).
  template <class T>
  __device__ __forceinline__ Axis<T> entries_of(const Tensor<4>& tensor) const {
    return Axis<T>::of(tensor, 3, image, index, head);
  }
  template <class T>
  __device__ __forceinline__ Axis<Pair<T>> pairs_of(const Tensor<5>& tensor) const {
    return Axis<Pair<T>>::template of<T>(tensor, 3, image, index, head);
  }

  template <class T>
  __device__ __forceinline__ Axis<const T> rows_of(const Tensor<4>& value, int channel) const {
    return Axis<const T>::of(value, 1, image, 0, head).beside(channel);
  }
};

// The samples of a query. With `kFused`, it has offsets, logits and a float32 reference.
template <class Coordinate, bool kFused>
class Samples {
 public:
  const int count;

  __device__ __forceinline__ Samples(const DeformAttnParams& attn, const Window& window,
                                     const LevelTable& table, const Query& query, const Team& team)
      : count(static_cast<int>(attn.weights.size[3])),
        window_(window),
        query_(query.index),
        table_(table),
        points_(attn.points),
        locations_(query.pairs_of<Coordinate>(attn.locations)),
        weights_(query.entries_of<Coordinate>(attn.weights)),
        reference_(Axis<float2>::of<float>(attn.reference, 2, query.image, query.index)),
        has_boxes_(attn.reference.size[3] == 4) {
    if constexpr (kFused) prepare_softmax(team);
  }

  __device__ __forceinline__ float weight(int sample) const { return normalise(entry(sample)); }

  __device__ __forceinline__ AttnSample locate(int sample) const {
    if (sample >= count) return {};
    const float2 location = locations_.at(sample)->floats();
    const float weight_entry = entry(sample);
    const int level_index = table_.level_of(points_, sample);
    const LevelTable::Entry level = table_.levels[level_index];

    Placement<float> across = Placement<float>::absolute(level.width);
    Placement<float> down = Placement<float>::absolute(level.height);
    if constexpr (kFused) {
      const float2 centre = reference_.at(level_index)[0];
      across = Placement<float>::around_point(level.width, centre.x);
      down = Placement<float>::around_point(level.height, centre.y);
      if (has_boxes_) {
        const float2 side = reference_.at(level_index)[1];
        across = Placement<float>::around_box(level.width, centre.x, side.x, level.points);
        down = Placement<float>::around_box(level.height, centre.y, side.y, level.points);
      }
    } else if (window_) {
      const int width = window_.output_width;
      const Window::Point centre = window_.centre(query_ / width, query_ % width);
      const Window::Point reach = window_.reach(sample);
      const float scale = static_cast<float>(window_.offset_scale);
      across = Placement<float>::in_window(centre.x, reach.x, scale);
      down = Placement<float>::in_window(centre.y, reach.y, scale);
    }
    const float x = across.position(location.x), y = down.position(location.y);
    const Bilinear<float> position(y, x, level.height, level.width);
    return {.level = level_index,
            .x = x,
            .y = y,
            .scale_x = across.scale,
            .scale_y = down.scale,
            .weight = normalise(weight_entry),
            .position = position,
            .cell = Cell::of(position, level.start, level.width)};
  }

 private:
  __device__ __forceinline__ float entry(int sample) const {
    return to_float(*weights_.at(sample));
  }

  __device__ __forceinline__ float normalise(float entry) const {
    return kFused ? __expf(entry - largest_) * normaliser_ : entry;
  }

  __device__ __forceinline__ void prepare_softmax(const Team& team) {
    float largest = -INFINITY, total = 0;
#pragma unroll 1
    for (int sample = team.lane; sample < count; sample += team.size) {
      largest = fmaxf(largest, entry(sample));
    }
    largest_ = team.max(largest);
#pragma unroll 1
    for (int sample = team.lane; sample < count; sample += team.size) total += weight(sample);
    normaliser_ = 1 / team.sum(total);
  }

  const Window& window_;
  const int query_;
  const LevelTable& table_;
  const PerLevel& points_;
  const Axis<Pair<Coordinate>> locations_;
  const Axis<Coordinate> weights_;
  const Axis<float2> reference_;
  const bool has_boxes_;
  float largest_ = 0, normaliser_ = 1;
};

// Calls `body.operator()<Coordinate, kFused>()` with the form of the samples.
template <class T, class Body>
void with_samples(const DeformAttnParams& attn, Body&& body) {
  with_coordinate<T>(attn.locations.dtype, [&]<class Coordinate>() {
    if (attn.reference) return body.template operator()<Coordinate, true>();
    body.template operator()<Coordinate, false>();
  });
}

}  // namespace unihead::gpu
