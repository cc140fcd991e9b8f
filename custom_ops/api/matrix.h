// The formats in which a [K, N] matrix is stored.
#pragma once

#include "api/array.h"

namespace pf {

// A packed weight is [ceil(N / kPanel), K, kPanel], zero-padded: each panel of columns is one sequential
// stream. Exported programs hold the four formats below, so their layout never changes.
constexpr int64_t kPanel = 16;

// A format's kernels are one file in cpu/gemm/formats/.
// X(name, the `weight_dtype` that it serves, its elements' dtype, whether each column has a float32 scale)
#define PF_PACKED_FORMATS(X)                             \
  X(Float32Panels, "float32", DType::kFloat32, false)    \
  X(BFloat16Panels, "bfloat16", DType::kBFloat16, false) \
  X(Float16Panels, "float16", DType::kFloat16, false)    \
  X(Int8Panels, "int8", DType::kInt8, true)

#define PF_ENUMERATOR(name, ...) k##name,
enum class WeightFormat : int32_t { kRowMajor, PF_PACKED_FORMATS(PF_ENUMERATOR) };
#undef PF_ENUMERATOR

struct Matrix {
  Array base;
  int64_t stride;  // from one row to the next or, if packed, from one panel to the next
  WeightFormat format = WeightFormat::kRowMajor;
  bool transposed = false;        // the matrix is the transpose of what is stored
  const float* scales = nullptr;  // one per stored column, in a format that has them
};

}  // namespace pf
