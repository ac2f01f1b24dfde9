// A team is 4, 8, 16 or 32 neighbouring lanes that share the channels of one row. Each lane works
// out a different sample's position, and the team then visits those samples together.
//
// Every lane of a warp must make the same calls, so loops over samples are padded, never left
// early.
#pragma once

#include "cuda/elements.cuh"

namespace unihead::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kWholeWarp = 0xffffffffu;
inline constexpr int kMinTeam = 4;

// The smallest team that covers `channels` with one chunk a lane, or else the largest.
template <class Chunk>
int team_size(int64_t channels, int largest = kWarpSize) {
  int size = kMinTeam;
  while (size < largest && size * Chunk::kSize < channels) size *= 2;
  return size;
}

struct Team {
  int size, lane;

  __device__ __forceinline__ explicit Team(int size) : size(size), lane(threadIdx.x & (size - 1)) {}

  __device__ __forceinline__ int index_in_block() const { return threadIdx.x >> (__ffs(size) - 1); }
  __device__ __forceinline__ int64_t index_in_grid() const {
    return (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) >> (__ffs(size) - 1);
  }

  // The `value` of one of the team's lanes.
  template <class T>
  __device__ __forceinline__ T from(int owner, T value) const {
    return __shfl_sync(kWholeWarp, value, owner, size);
  }

  __device__ __forceinline__ float sum(float value) const {
#pragma unroll 1
    for (int distance = 1; distance < size; distance *= 2) {
      value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
    return value;
  }

  __device__ __forceinline__ float max(float value) const {
#pragma unroll 1
    for (int distance = 1; distance < size; distance *= 2) {
      value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
    }
    return value;
  }

  // Sums `parts[i]` over the team, and adds it to the `totals` of lane `first_owner + i`, where
  // `first_owner` is a multiple of four. Each exchange halves what a lane holds, which takes 3
  // shuffles where four separate sums would take 8.
  template <int N>
  __device__ __forceinline__ void add_to_owners(const float (&parts)[kMinTeam][N], int first_owner,
                                                float (&totals)[N]) const {
    const auto exchange = [this](float low, float high, int distance) {
      const bool is_high = lane & distance;
      return (is_high ? high : low) + __shfl_xor_sync(kWholeWarp, is_high ? low : high, distance);
    };
    float sums[N];
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const float first_pair = exchange(parts[0][n], parts[1][n], 1);
      const float second_pair = exchange(parts[2][n], parts[3][n], 1);
      sums[n] = exchange(first_pair, second_pair, 2);
    }
#pragma unroll 1
    for (int distance = kMinTeam; distance < size; distance *= 2) {
#pragma unroll
      for (int n = 0; n < N; ++n) sums[n] += __shfl_xor_sync(kWholeWarp, sums[n], distance);
    }
    if ((lane & -kMinTeam) != first_owner) return;
#pragma unroll
    for (int n = 0; n < N; ++n) totals[n] += sums[n];
  }
};

}  // namespace unihead::gpu
