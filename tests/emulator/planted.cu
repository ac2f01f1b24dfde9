// A small kernel with a choice of faults, which shows that the emulator catches each. Without a
// fault, it copies 64 chunks through shared memory in reverse order.
#include "cuda/launch.cuh"
#include "cuda/ptx.h"

namespace unihead::gpu {
namespace {

constexpr int kThreads = 64;

enum Fault {
  kNone,
  kMissingBarrier,
  kMissingWait,
  kEarlyReuse,
  kSkippedBarrier,
  kMisaligned,
  kSharedOverrun,
  kGlobalOverrun,
};

struct Planted {
  UNIHEAD_KEYWORDS(
    Tensor<2> source, target;  // (64, 4) float32
    int fault;
  )
};

struct Storage {
  float4 chunks[kThreads];
};

__global__ void planted_kernel(const Planted planted) {
  const int thread = threadIdx.x, fault = planted.fault;
  float4* chunks = shared_memory<Storage>().chunks;
  copy_async(chunks + thread, planted.source.at<float>(thread, fault == kMisaligned), true);
  commit_copies();
  if (fault != kMissingWait) wait_for_copies<0>();
  if (fault != kMissingBarrier && (fault != kSkippedBarrier || thread < 32)) __syncthreads();

  const float4 chunk = chunks[kThreads - 1 - thread + (fault == kSharedOverrun)];
  // Harmless if the first warp happens to run first, which is why there are two orders.
  if (fault == kEarlyReuse && thread >= 32) chunks[thread] = {};
  *reinterpret_cast<float4*>(planted.target.at<float>(thread + (fault == kGlobalOverrun))) = chunk;
  wait_for_copies<0>();
}

void run(const Planted& planted, const Context& context) {
  launch(planted_kernel, {1, kThreads, sizeof(Storage)}, planted, context);
}

const Kernel kPlanted("planted_fault", run);

}  // namespace
}  // namespace unihead::gpu
