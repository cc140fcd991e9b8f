// A linear layer's weight, as a binding hands it over.
#pragma once

#include <string_view>

#include "api/context.h"
#include "api/matrix.h"

namespace pf {

struct PackedFormat {
  WeightFormat id;
  std::string_view weight_dtype;
  DType dtype;
  bool has_scales;
  int64_t k_multiple;

  Shape stored_shape(int64_t k, int64_t n) const {
    return {(n + kPanel - 1) / kPanel, (k + k_multiple - 1) / k_multiple * k_multiple, kPanel};
  }
};

#define PF_ROW(name, ...) {WeightFormat::k##name, __VA_ARGS__},
inline constexpr PackedFormat kPackedFormats[] = {PF_PACKED_FORMATS(PF_ROW)};
#undef PF_ROW

inline const PackedFormat& packed_format(WeightFormat id) {
  for (const PackedFormat& format : kPackedFormats) {
    if (format.id == id) return format;
  }
  refuse("the weight format ", static_cast<int>(id), " is unknown");
}

// A [k, n] weight: `PackedWeight` in paddle_fusion/ops/weight.py.
struct PackedWeight {
  WeightFormat format;
  Tensor data, scales;  // scales is absent in a format that has none
  int64_t k, n;

  Matrix read(Context& context) const {
    require(0 <= std::min(k, n) && std::max(k, n) < int64_t{1} << 40, "a weight is ", k, " by ", n);
    const float* column_scales = scales ? context.read_floats("scales", scales, {n}) : nullptr;
    if (format == WeightFormat::kRowMajor) {
      const Array base = scales ? context.read("weight", data, {k, n}, {DType::kInt8})
                                : context.read("weight", data, {k, n});
      return {base, n, format, false, column_scales};
    }
    const PackedFormat& packed = packed_format(format);
    require(bool(scales) == packed.has_scales, "the scales do not go with the weight's format");
    const Shape stored = packed.stored_shape(k, n);
    return {context.read("weight", data, stored, {packed.dtype}), stored[1] * kPanel, format, false,
            column_scales};
  }
};

}  // namespace pf
