// Reading and writing floats of any type. Arithmetic is always in float32.
//
// Features move in chunks, whose type is a template parameter. Coordinates are a small part of the
// work, so their type is a run-time value, which keeps the number of compiled kernels down.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/ptx.h"

namespace unihead::gpu {

inline constexpr int kChunkBytes = 16;

template <class T>
__device__ __forceinline__ float to_float(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return unpack<T>(reinterpret_cast<const uint16_t&>(value)).x;
  }
}

template <class T>
__device__ __forceinline__ void store_as(T* to, float value) {
  if constexpr (std::is_same_v<T, float>) {
    *to = value;
  } else {
    *reinterpret_cast<uint16_t*>(to) = static_cast<uint16_t>(pack<T>(value, 0));
  }
}

// 16 aligned bytes of neighbouring channels.
template <class T>
struct WideChunk {
  using Element = T;
  static constexpr int kSize = kChunkBytes / sizeof(T);

  uint4 bits;

  __device__ __forceinline__ static WideChunk load(const T* from, bool present) {
    return {load_or_zero(from, present)};
  }

  __device__ __forceinline__ float operator[](int index) const {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[index]);
    } else {
      const float2 pair = unpack<T>(words[index / 2]);
      return index % 2 ? pair.y : pair.x;
    }
  }

  __device__ __forceinline__ static void store(T* to, const float (&values)[kSize]) {
    if constexpr (std::is_same_v<T, float>) {
      *reinterpret_cast<float4*>(to) = {values[0], values[1], values[2], values[3]};
    } else {
      *reinterpret_cast<uint4*>(to) = {pack<T>(values[0], values[1]), pack<T>(values[2], values[3]),
                                       pack<T>(values[4], values[5]),
                                       pack<T>(values[6], values[7])};
    }
  }
};

// One channel, for sizes and addresses that do not divide into wide chunks.
template <class T>
struct NarrowChunk {
  using Element = T;
  static constexpr int kSize = 1;

  T value;

  __device__ __forceinline__ static NarrowChunk load(const T* from, bool present) {
    return {present ? *from : T{}};
  }
  __device__ __forceinline__ float operator[](int) const { return to_float(value); }
  __device__ __forceinline__ static void store(T* to, const float (&values)[1]) {
    store_as(to, values[0]);
  }
};

template <class Chunk>
__device__ __forceinline__ float dot(const Chunk& a, const Chunk& b) {
  float total = a[0] * b[0];
#pragma unroll
  for (int i = 1; i < Chunk::kSize; ++i) total += a[i] * b[i];
  return total;
}

UNIHEAD_INLINE int element_bytes(DType dtype) { return dtype == DType::float32 ? 4 : 2; }

// A coordinate is loaded and converted in two steps, so that other work can hide the load.
template <int Rank>
__device__ __forceinline__ uint32_t load_bits(const Tensor<Rank>& tensor, int64_t offset,
                                              bool present = true) {
  const bool is_single = tensor.dtype == DType::float32;
  const char* from = static_cast<const char*>(tensor.data) + offset * element_bytes(tensor.dtype);
  uint32_t bits = 0;
  if (present && is_single) bits = *reinterpret_cast<const uint32_t*>(from);
  if (present && !is_single) bits = *reinterpret_cast<const uint16_t*>(from);
  return bits;
}

__device__ __forceinline__ float bits_to_float(uint32_t bits, DType dtype) {
  const float half = unpack<Half>(bits).x;
  const float other = __uint_as_float(dtype == DType::bfloat16 ? bits << 16 : bits);
  return dtype == DType::float16 ? half : other;
}

template <int Rank>
__device__ __forceinline__ float load_float(const Tensor<Rank>& tensor, int64_t offset) {
  return bits_to_float(load_bits(tensor, offset), tensor.dtype);
}

template <int Rank>
__device__ __forceinline__ void store_float(const Tensor<Rank>& tensor, int64_t offset,
                                            float value) {
  if (tensor.dtype == DType::float32) {
    static_cast<float*>(tensor.data)[offset] = value;
  } else {
    const uint32_t bits =
        tensor.dtype == DType::float16 ? pack<Half>(value, 0) : pack<BFloat16>(value, 0);
    static_cast<uint16_t*>(tensor.data)[offset] = static_cast<uint16_t>(bits);
  }
}

// Whether the last axis of a tensor can move in wide chunks. A null tensor is no obstacle.
template <int Rank>
bool has_wide_rows(const Tensor<Rank>& tensor) {
  if (!tensor) return true;
  const int chunk = kChunkBytes / element_bytes(tensor.dtype);
  bool wide = reinterpret_cast<uintptr_t>(tensor.data) % kChunkBytes == 0 &&
              tensor.stride[Rank - 1] == 1 && tensor.size[Rank - 1] % chunk == 0;
  for (int axis = 0; axis + 1 < Rank; ++axis) {
    wide = wide && (tensor.size[axis] == 1 || tensor.stride[axis] % chunk == 0);
  }
  return wide;
}

// Calls `body.operator()<T>()` with the element type.
template <class Body>
void with_element(DType dtype, Body&& body) {
  if (dtype == DType::float16) return body.template operator()<Half>();
  if (dtype == DType::bfloat16) return body.template operator()<BFloat16>();
  require(dtype == DType::float32, "the CUDA kernels take float16, bfloat16 or float32");
  body.template operator()<float>();
}

// Calls `body.operator()<Chunk>()` with the chunk type.
template <class Body>
void with_chunk(DType dtype, bool wide, Body&& body) {
  with_element(dtype, [&]<class T>() {
    if (wide) return body.template operator()<WideChunk<T>>();
    body.template operator()<NarrowChunk<T>>();
  });
}

}  // namespace unihead::gpu
