// The formats in which a [K, N] matrix is stored.
#pragma once

#include "api/array.h"

namespace pf {

// A packed weight is [ceil(N / kPanel), K, kPanel] elements, zero-padded: each panel of columns is one
// sequential stream. Exported programs hold the four formats named Panels, so their layout never changes.
// Those named Words interleave K for a matrix unit, and permit its arithmetic.
constexpr int64_t kPanel = 16;

// A format's kernels are one file in cpu/gemm/formats/.
// X(name, the `weight_dtype` that it serves, its elements' dtype, whether each column has a float32 scale,
//   the multiple to which K is padded)
#define PF_PACKED_FORMATS(X)                                \
  X(Float32Panels, "float32", DType::kFloat32, false, 1)    \
  X(BFloat16Panels, "bfloat16", DType::kBFloat16, false, 1) \
  X(Float16Panels, "float16", DType::kFloat16, false, 1)    \
  X(Int8Panels, "int8", DType::kInt8, true, 1)              \
  X(BFloat16Words, "bfloat16", DType::kBFloat16, false, 32) \
  X(Int8Words, "int8", DType::kInt8, true, 64)

#define PF_ENUMERATOR(name, ...) k##name,
enum class WeightFormat : int32_t { kRowMajor, PF_PACKED_FORMATS(PF_ENUMERATOR) };
#undef PF_ENUMERATOR

constexpr bool is_in_words(WeightFormat format) {
  return format == WeightFormat::kBFloat16Words || format == WeightFormat::kInt8Words;
}

struct Matrix {
  Array base;
  int64_t stride;  // from one row to the next or, if packed, from one panel to the next
  WeightFormat format = WeightFormat::kRowMajor;
  bool transposed = false;        // the matrix is the transpose of what is stored
  const float* scales = nullptr;  // one per stored column, in a format that has them
};

}  // namespace pf
