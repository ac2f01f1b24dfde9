// Launching a kernel on PyTorch's stream. A grid has one dimension, since the others end at 65,535.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "common/kernel.h"

namespace unihead::gpu {

inline constexpr int kMaxInt = std::numeric_limits<int>::max();
inline constexpr size_t kDefaultSharedBytes = 48 * 1024;
inline constexpr size_t kMaxSharedBytes = 99 * 1024;  // What consumer cards give a block.

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Python sees a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// This library has its own copy of the runtime, which has not seen PyTorch choose a device. Once in
// each call from Python is enough, and no less will do, since PyTorch may switch between calls.
inline cudaStream_t enter(const Context& context) {
  if (!context.is_device_set) check(cudaSetDevice(context.device));
  context.is_device_set = true;
  return static_cast<cudaStream_t>(context.stream);
}

// A device remembers this for each kernel, so it is told only when the kernel needs more.
template <class Params>
void allow_shared_bytes(void (*kernel)(Params), int device, size_t bytes) {
  static std::mutex mutex;
  static std::map<std::pair<uintptr_t, int>, size_t> allowances;
  const std::lock_guard lock(mutex);
  size_t& allowed = allowances[{reinterpret_cast<uintptr_t>(kernel), device}];
  if (bytes <= allowed) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(bytes)));
  allowed = bytes;
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

template <class Params>
void launch(void (*kernel)(Params), const Grid& grid, const Params& params,
            const Context& context) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= kMaxInt, "the tensors need more than 2^31 blocks; split the batch");
  const cudaStream_t stream = enter(context);
  if (grid.shared_bytes > kDefaultSharedBytes) {
    allow_shared_bytes(kernel, context.device, grid.shared_bytes);
  }
  void* arguments[] = {const_cast<Params*>(&params)};
  // CUDA 12.1 declares a `const T*`, from which a function's type cannot be deduced.
  check(cudaLaunchKernel<void(Params)>(kernel, dim3(static_cast<unsigned>(grid.blocks)),
                                       dim3(grid.threads), arguments, grid.shared_bytes, stream));
}

}  // namespace unihead::gpu
