// The part of DLPack's C exchange API (major version 1) that lends a view of a tensor. Paddle has it
// from 3.3.
//
// Outputs never go through DLPack. Paddle frees imported tensors under one lock, so exporting such an output
// and importing it again would deadlock on release.
#pragma once

#include <cstdint>

#include "api/array.h"

namespace pf::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr char kCapsuleName[] = "dlpack_exchange_api";

struct View {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;

  DType dtype() const {
    constexpr int kInt = 0, kFloat = 2, kBFloat = 4, kBool = 6;
    if (type_code == kFloat && type_bits == 32) return DType::kFloat32;
    if (type_code == kFloat && type_bits == 16) return DType::kFloat16;
    if (type_code == kBFloat) return DType::kBFloat16;
    if (type_code == kInt && type_bits == 8) return DType::kInt8;
    if (type_code == kInt && type_bits == 32) return DType::kInt32;
    if (type_code == kInt && type_bits == 64) return DType::kInt64;
    return type_code == kBool ? DType::kBool : DType::kOther;
  }
};

struct ExchangeApi {
  uint32_t major_version, minor_version;
  const void* older_api;
  const void* owning_functions[3];
  int (*borrow)(void* python_tensor, View* out);  // 0, or -1 with Python's error set; may be null
};

}  // namespace pf::dlpack
