// Every instruction that the kernels name directly, each behind a tiny wrapper. The host emulator
// replaces this header, and only this one, with tests/emulator/include/cuda/ptx.h.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace unihead::gpu {

using Half = __half;
using BFloat16 = __nv_bfloat16;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
inline constexpr bool kHasVectorAtomics = false;
#else
inline constexpr bool kHasVectorAtomics = true;
#endif

// Opens a kernel that uses `mma` or asynchronous copies. Before sm_80, the compiler drops the rest.
__device__ __forceinline__ void require_ampere() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
  __trap();
  __builtin_unreachable();
#endif
}

// The block's dynamic shared memory.
template <class Layout>
__device__ __forceinline__ Layout& shared_memory() {
  extern __shared__ __align__(128) unsigned char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

// Two 16-bit values in a register, the first in its low half.
template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, Half>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
}

template <class T>
__device__ __forceinline__ uint32_t pack(float first, float second) {
  if constexpr (std::is_same_v<T, Half>) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

// `base` plus `index · stride` bytes. Left to itself, the compiler often takes four instructions.
template <class T>
__device__ __forceinline__ T* stride_from(T* base, int index, int stride) {
  int64_t bytes;
  asm("mul.wide.s32 %0, %1, %2;" : "=l"(bytes) : "r"(index), "r"(stride));
  return reinterpret_cast<T*>(const_cast<char*>(reinterpret_cast<const char*>(base)) + bytes);
}

// 16 bytes of global memory, or zeros. A predicate, unlike a branch, lets loads overlap.
__device__ __forceinline__ uint4 load_or_zero(const void* from, uint32_t present) {
  uint4 bits = {0, 0, 0, 0};
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
               : "l"(from), "r"(present)
               : "memory");
  return bits;
}

// Adds four floats to 16 aligned bytes of global memory, each atomically.
__device__ __forceinline__ void reduce_add(float* to, float4 values) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values.x),
               "f"(values.y), "f"(values.z), "f"(values.w));
#else
  atomicAdd(to, values.x);
  atomicAdd(to + 1, values.y);
  atomicAdd(to + 2, values.z);
  atomicAdd(to + 3, values.w);
#endif
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes, or zeros, from global to shared memory, bypassing L1.
__device__ __forceinline__ void copy_async(void* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the newest `kPending`.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8×8 matrices of 16-bit values from shared memory. Lanes 8m to 8m + 7 give the rows of matrix
// m, and each lane gets columns 2·(lane % 4) and the next, of row lane / 4, of each matrix.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums (16×8) += a (16×16) · bᵀ (8×16), across a warp. `a` holds its four 8×8 quarters column by
// column, and `b` its two halves. A lane's sums are two columns of row lane / 4, then of 8 below.
template <class T>
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0,
                                    uint32_t b1) {
  if constexpr (std::is_same_v<T, Half>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace unihead::gpu
