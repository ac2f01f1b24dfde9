// The prefix sum of the counting sort. A block scans 1024 bins of a plane, and claims room for them
// from the plane's total. Blocks claim in any order, so none waits for another.
#include "cuda/sort.cuh"
#include "cuda/team.cuh"

namespace unihead::gpu {
namespace {

constexpr int kThreads = kWarpSize * kWarpSize;

struct ScanStorage {
  int warp_start[kWarpSize];
};

__device__ int sum_of_lanes_up_to_here(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % kWarpSize >= distance) value += earlier;
  }
  return value;
}

__global__ void __launch_bounds__(kThreads) scan_bins_kernel(const BinCounts table) {
  int* warp_start = shared_memory<ScanStorage>().warp_start;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const unsigned blocks_per_plane = ceil_div(table.bins, kThreads);
  int* counts = table.of(blockIdx.x / blocks_per_plane);
  const int bin = blockIdx.x % blocks_per_plane * kThreads + threadIdx.x;

  const int count = bin < table.bins ? counts[bin] : 0;
  const int end_in_warp = sum_of_lanes_up_to_here(count);
  if (lane == kWarpSize - 1) warp_start[warp] = end_in_warp;
  __syncthreads();

  if (warp == 0) {
    const int warp_count = warp_start[lane];
    const int end_in_block = sum_of_lanes_up_to_here(warp_count);
    const int claimed = lane == kWarpSize - 1 ? atomicAdd(counts + table.bins, end_in_block) : 0;
    warp_start[lane] = __shfl_sync(kWholeWarp, claimed, kWarpSize - 1) + end_in_block - warp_count;
  }
  __syncthreads();

  if (bin < table.bins) counts[bin] = warp_start[warp] + end_in_warp - count;
}

}  // namespace

void BinCounts::clear(const Context& context) const {
  check(cudaMemsetAsync(counts, 0, planes * (bins + 1) * sizeof(int), enter(context)));
}

void BinCounts::scan(const Context& context) const {
  launch(scan_bins_kernel, {planes * ceil_div(bins, kThreads), kThreads, sizeof(ScanStorage)},
         *this, context);
}

}  // namespace unihead::gpu
