// The part of DLPack's C ABI, version 1, that reads a tensor in place. PyTorch exports it as
// `torch.Tensor.__dlpack_c_exchange_api__`. The layouts are those of the standard's dlpack.h.
#pragma once

#include <cstdint>

namespace unihead::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr const char* kCapsuleName = "dlpack_exchange_api";

enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBfloat = 4 };

struct DataType {
  TypeCode code;
  uint8_t bits;
  uint16_t lanes = 1;

  bool operator==(const DataType&) const = default;
};

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  DataType dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major_version, minor_version;
  const ExchangeApi* previous;
  void (*functions_that_own_tensors[3])();
  // Returns zero, or else sets a Python exception.
  int (*tensor_from_object)(void* object, Tensor* tensor);
};

}  // namespace unihead::dlpack
