// The part of the CUDA language and runtime that the kernels use, for a host compiler.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <map>

#include "scheduler.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(8) float2 {
  float x, y;
};

struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using std::max;
using std::min;

inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline long long __float2ll_rn(float value) { return std::llrint(value); }
#define __expf std::exp  // The C library has taken the name.
inline int __ffs(int value) { return __builtin_ffs(value); }

// Only one fiber runs at a time.
template <class T>
T atomicAdd(T* to, std::type_identity_t<T> value) {
  emulator::check_aligned(to, sizeof(T));
  const T before = *to;
  *to += value;
  return before;
}

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_warp(nullptr, nullptr); }

namespace emulator {

inline int lane() { return threadIdx.x % kLanes; }

template <class T>
T shuffle(unsigned mask, T value, int source_lane) {
  struct Operands {
    T value;
    int source_lane;
    T result;
  };
  if (mask != 0xffffffffu) fault("only whole-warp shuffles are emulated");
  Operands own = {value, source_lane, {}};
  sync_warp(
      [](void* const* lanes) {
        for (int lane = 0; lane < kLanes; ++lane) {
          Operands& operands = *static_cast<Operands*>(lanes[lane]);
          operands.result = static_cast<Operands*>(lanes[operands.source_lane])->value;
        }
      },
      &own);
  return own.result;
}

}  // namespace emulator

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = emulator::kLanes) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) + (source & (width - 1)));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return emulator::shuffle(mask, value, emulator::lane() ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = emulator::lane();
  return emulator::shuffle(mask, value, lane >= distance ? lane - distance : lane);
}

// An error is its own message.
using cudaError_t = const char*;
using cudaStream_t = void*;
inline constexpr cudaError_t cudaSuccess = nullptr;

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
struct cudaFuncAttributes {
  int ptxVersion;
};

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  std::memset(to, value, bytes);
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = emulator::device.multiprocessors;
  return cudaSuccess;
}

template <class Function>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Function*) {
  attributes->ptxVersion = emulator::device.capability;
  return cudaSuccess;
}

// The most shared memory that a kernel may be launched with.
template <class Function>
size_t& shared_allowance(Function* kernel) {
  static std::map<uintptr_t, size_t> allowances;
  return allowances.try_emplace(reinterpret_cast<uintptr_t>(kernel), 48 * 1024).first->second;
}

// The launch checks the card's limit, since the emulated card changes from test to test.
template <class Function>
cudaError_t cudaFuncSetAttribute(Function* kernel, cudaFuncAttribute, int bytes) {
  shared_allowance(kernel) = bytes;
  return cudaSuccess;
}

template <class Function, class Params>
cudaError_t cudaLaunchKernel(void (*kernel)(Params), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  static_assert(sizeof(Params) <= 4096, "a kernel's parameters may take 4 KB");
  const size_t consumer_card_limit = (emulator::device.capability < 80 ? 64 : 99) * 1024;
  if (shared_bytes > consumer_card_limit) return "too much shared memory";
  if (shared_bytes > shared_allowance(kernel)) return "more shared memory than was asked for";
  const Params& params = *static_cast<const Params*>(arguments[0]);
  return emulator::run_grid(grid.x, block.x, shared_bytes, [&] { kernel(params); });
}
