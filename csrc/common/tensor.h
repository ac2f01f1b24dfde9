// How a kernel sees a tensor: a pointer, an element type, sizes and strides. Python owns the
// memory.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define UNIHEAD_INLINE __host__ __device__ __forceinline__
#else
#define UNIHEAD_INLINE inline __attribute__((always_inline))
#endif

namespace unihead {

enum class DType { float16, bfloat16, float32, float64, int32, int64, uint8 };

template <int Rank>
struct Tensor {
  void* data;
  DType dtype;
  int64_t size[Rank];
  int64_t stride[Rank];  // In elements.

  UNIHEAD_INLINE explicit operator bool() const { return data != nullptr; }

  // Distance in elements from `data`. Indices left off the end are zero.
  template <class... Index>
  UNIHEAD_INLINE int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= Rank);
    int64_t total = 0;
    [[maybe_unused]] int axis = 0;
    ((total += static_cast<int64_t>(index) * stride[axis++]), ...);
    return total;
  }

  template <class T, class... Index>
  UNIHEAD_INLINE T* at(Index... index) const {
    return static_cast<T*>(data) + offset(index...);
  }
};

// One that Python may pass as None. It is then all zeros, and so false.
template <int Rank>
struct OptionalTensor : Tensor<Rank> {};

template <class A, class B>
UNIHEAD_INLINE constexpr A ceil_div(A count, B step) {
  return (count + step - 1) / step;
}

template <class A, class B>
UNIHEAD_INLINE constexpr A round_up(A count, B step) {
  return ceil_div(count, step) * step;
}

}  // namespace unihead
