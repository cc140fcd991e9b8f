// How a kernel sees memory: raw pointers, sizes and strides, for the CPU and for CUDA alike.
// Sizes and strides count elements. The caller has checked every shape and, on the CPU, every index.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define PF_HOST_DEVICE __host__ __device__
#else
#define PF_HOST_DEVICE
#endif

namespace pf {

enum class DType : int32_t { kFloat32, kBFloat16, kFloat16, kInt8, kBool, kInt32, kInt64, kOther };

PF_HOST_DEVICE constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kInt64) return 8;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 ? 2 : 1;
}

// The narrowest type to which a product may round its operands. int8 permits bfloat16 too.
enum class Compute : int32_t { kFloat32, kBFloat16, kInt8 };

// A typed pointer. Null stands for an absent tensor, and stays null when offset.
struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  PF_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  PF_HOST_DEVICE Array operator+(int64_t elements) const {
    return {data ? static_cast<char*>(data) + elements * size_of(dtype) : nullptr, dtype};
  }
  // Element i of an int32 or int64 array.
  PF_HOST_DEVICE int64_t index_at(int64_t i) const {
    return dtype == DType::kInt64 ? static_cast<const int64_t*>(data)[i]
                                  : static_cast<const int32_t*>(data)[i];
  }
};

// [batch, token, head] -> a contiguous row. Every layout is a choice of strides.
struct Heads {
  Array base;
  int64_t batch_stride = 0, token_stride = 0, head_stride = 0;

  PF_HOST_DEVICE Array row(int64_t batch, int64_t token, int64_t head) const {
    return base + (batch * batch_stride + token * token_stride + head * head_stride);
  }
};

constexpr int kMaxRank = 9;  // Paddle's

}  // namespace pf
