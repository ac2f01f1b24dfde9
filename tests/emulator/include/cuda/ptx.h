// The host twin of each wrapper in csrc/cuda/ptx.h. Fragment layouts are those of the PTX manual's
// mma.m16n8k16 and ldmatrix, as CUTLASS's MMA_Traits and Copy_Traits give them.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

namespace unihead::gpu {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

inline constexpr bool kHasVectorAtomics = true;

inline void require_ampere() {
  if (emulator::device.capability < 80) emulator::fault("an instruction that needs sm_80");
}

namespace twin {

template <class T>
float widen(uint16_t bits) {
  if constexpr (std::is_same_v<T, Half>) {
    const float magnitude = __uint_as_float((bits & 0x7fffu) << 13) * 0x1p112f;
    const bool is_finite = (bits & 0x7c00) != 0x7c00;
    const float special = bits & 0x3ff ? NAN : INFINITY;
    return std::copysign(is_finite ? magnitude : special, bits & 0x8000 ? -1.f : 1.f);
  } else {
    return __uint_as_float(uint32_t{bits} << 16);
  }
}

template <class T>
uint32_t round_to(float value) {
  if constexpr (std::is_same_v<T, Half>) {
    return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  } else {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
}

struct MatrixLoad {
  const void* row;
  uint32_t* matrices;
};

inline void load_matrices(void* const* lanes) {
  const auto operands = [&](int lane) { return static_cast<MatrixLoad*>(lanes[lane]); };
  for (int matrix = 0; matrix < 4; ++matrix) {
    unsigned banks = 0;
    for (int row = 0; row < 8; ++row) {
      const auto* words = static_cast<const uint32_t*>(operands(8 * matrix + row)->row);
      for (int word = 0; word < 4; ++word) operands(4 * row + word)->matrices[matrix] = words[word];
      banks |= 1 << reinterpret_cast<uintptr_t>(words) / 16 % 8;
    }
    // Legal on a GPU, but it would mean that a swizzle is wrong.
    if (banks != 0xff) emulator::fault("ldmatrix has a bank conflict");
  }
}

struct Product {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

template <class T>
void mma(void* const* lanes) {
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < emulator::kLanes; ++lane) {
    const Product& own = *static_cast<Product*>(lanes[lane]);
    const int group = lane / 4, pair = lane % 4 * 2;
    for (int i = 0; i < 8; ++i) {
      a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = widen<T>(own.a[i / 2] >> i % 2 * 16);
    }
    for (int i = 0; i < 4; ++i) {
      b[pair + i % 2 + i / 2 * 8][group] = widen<T>(own.b[i / 2] >> i % 2 * 16);
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) product[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < emulator::kLanes; ++lane) {
    float* sums = static_cast<Product*>(lanes[lane])->sums;
    for (int i = 0; i < 4; ++i) sums[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace twin

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(emulator::shared_memory(sizeof(Layout)));
}

template <class T>
float2 unpack(uint32_t pair) {
  return {twin::widen<T>(pair), twin::widen<T>(pair >> 16)};
}

template <class T>
uint32_t pack(float first, float second) {
  return twin::round_to<T>(first) | twin::round_to<T>(second) << 16;
}

template <class T>
T* stride_from(T* base, int index, int stride) {
  return reinterpret_cast<T*>(reinterpret_cast<intptr_t>(base) + int64_t{index} * stride);
}

inline uint4 load_or_zero(const void* from, uint32_t present) {
  if (!present) return {};
  emulator::check_aligned(from, 16);
  return *static_cast<const uint4*>(from);
}

inline void reduce_add(float* to, float4 values) {
  emulator::check_aligned(to, 16);
  to[0] += values.x;
  to[1] += values.y;
  to[2] += values.z;
  to[3] += values.w;
}

inline void copy_async(void* to, const void* from, bool present) {
  require_ampere();
  emulator::check_aligned(to, 16);
  emulator::check_aligned(from, 16);
  emulator::check_shared(to, 16);
  const uint4 bytes = load_or_zero(from, present);
  emulator::start_copy(to, &bytes);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

inline void load_matrices(uint32_t (&matrices)[4], const void* row) {
  emulator::check_aligned(row, 16);
  emulator::check_shared(row, 16);
  twin::MatrixLoad operands = {row, matrices};
  emulator::sync_warp(twin::load_matrices, &operands);
}

template <class T>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  require_ampere();
  twin::Product operands = {sums, a, {b0, b1}};
  emulator::sync_warp(twin::mma<T>, &operands);
}

}  // namespace unihead::gpu
