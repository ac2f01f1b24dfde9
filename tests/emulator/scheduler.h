// Runs a CUDA grid on the host: block after block, with a block's threads as fibers.
//
// A warp runs alone until it reaches __syncthreads, and a lane until it reaches a warp-wide
// instruction. That is as far ahead as a GPU could ever let them run, so a missing barrier shows in
// one of the two thread orders.
#pragma once

#include <cstddef>
#include <functional>

struct dim3 {
  unsigned x;
  explicit constexpr dim3(unsigned x = 1) : x(x) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline constexpr int kLanes = 32;
inline constexpr int kPoison = 0xff;  // NaN in every float type.

struct Device {
  int capability = 90;
  int multiprocessors = 132;
  bool reverse = false;  // Blocks, warps and lanes run from last to first.
};
extern Device device;

// Returns why the grid stopped, or null if it finished.
const char* run_grid(unsigned blocks, unsigned threads, size_t shared_bytes,
                     const std::function<void()>& kernel);

// The rest is for kernels to call.

// Stops the grid, as a hardware exception would.
void fault(const char* reason);

void* shared_memory(size_t bytes);
void check_shared(const void* address, size_t bytes);
void check_aligned(const void* address, size_t bytes);

void sync_block();

// Waits until every lane of the warp has given its operands. `instruction` then runs once on all.
using WarpInstruction = void (*)(void* const* operands);
void sync_warp(WarpInstruction instruction, void* operands);

// A copy poisons its target when it starts, and lands only when it is waited for.
void start_copy(void* to, const void* sixteen_bytes);
void commit_copies();
void wait_for_copies(int pending_groups);

}  // namespace emulator
