// Reading and writing floats of any type. Arithmetic is always in float32.
//
// Features move in chunks of channels. Coordinates, which include masks and attention weights, are
// either all float32 or all of the features' type.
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

  __device__ __forceinline__ static WideChunk load(const T* from, uint32_t present) {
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

  __device__ __forceinline__ static NarrowChunk load(const T* from, uint32_t present) {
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

// Two adjacent, aligned coordinates, which move as one.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  std::conditional_t<std::is_same_v<T, float>, float2, uint32_t> bits;

  __device__ __forceinline__ static Pair of(float first, float second) {
    if constexpr (std::is_same_v<T, float>) {
      return {{first, second}};
    } else {
      return {pack<T>(first, second)};
    }
  }

  __device__ __forceinline__ float2 floats() const {
    if constexpr (std::is_same_v<T, float>) {
      return bits;
    } else {
      return unpack<T>(bits);
    }
  }
};

// Items along one axis of a tensor. With a 32-bit stride, an address takes one instruction.
template <class T>
struct Axis {
  T* first;
  int stride_bytes;

  // From the element at `index...` of a tensor of `Element`.
  template <class Element = T, int Rank, class... Index>
  __device__ __forceinline__ static Axis of(const Tensor<Rank>& tensor, int axis, Index... index) {
    return {reinterpret_cast<T*>(tensor.template at<Element>(index...)),
            static_cast<int>(tensor.stride[axis] * sizeof(Element))};
  }

  // The parallel axis that starts `items` further along a dense row.
  __device__ __forceinline__ Axis beside(int items) const { return {first + items, stride_bytes}; }

  __device__ __forceinline__ Axis from(int index) const { return {at(index), stride_bytes}; }

  __device__ __forceinline__ T* at(int index) const {
    return stride_from(first, index, stride_bytes);
  }
};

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

// Calls `body.operator()<Coordinate>()` with the type of the coordinates that go with T.
template <class T, class Body>
void with_coordinate(DType dtype, Body&& body) {
  if (dtype == DType::float32) return body.template operator()<float>();
  body.template operator()<T>();
}

}  // namespace unihead::gpu
