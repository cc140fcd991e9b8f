// Converting a weight to a packed format, and back.
#pragma once

#include "api/weight.h"

namespace pf {

// For int8, scale = max |column| / 127, and each element is weight / scale rounded to nearest even.
struct PackArgs {
  Matrix weight;  // [k, n] in WeightFormat::kRowMajor, of any float dtype; it may be transposed
  int64_t k, n;
  Matrix packed;   // its elements, padding included, and its scales are written
  float* max_abs;  // gets the largest magnitude in `weight`, or NaN if it holds one
};

// out = the values that `packed` stands for
struct UnpackArgs {
  Matrix packed;
  int64_t k, n;
  Array out;  // [k, n] in any float dtype
};

// -> the packed elements; the scales, if the format has them; the largest magnitude, as [1]
struct Pack {
  Tensor weight;
  WeightFormat format;

  void run(Context& context) const {
    const PackedFormat& packed = packed_format(format);
    require(!shape_of("weight", weight, 2, 2).is_empty(), "weight is empty");
    PackArgs a{read_source(context), weight.shape[0], weight.shape[1]};
    const Shape stored = packed.stored_shape(a.k, a.n);
    a.packed = {context.output(stored, packed.dtype), stored[1] * kPanel, format};
    if (packed.has_scales) {
      a.packed.scales = context.output_floats({a.n});
    } else {
      context.skip_output();
    }
    a.max_abs = context.output_floats({1});
    context.launch(&a);
  }

  // A transposed weight, or a run of a wider one's columns, is read where it lies.
  Matrix read_source(Context& context) const {
    const bool strided = !weight.contiguous;
    const bool by_rows = strided && weight.strides[1] == 1, by_columns = strided && weight.strides[0] == 1;
    if (!by_rows && !by_columns) return {context.read("weight", weight, weight.shape), weight.shape[1]};
    Context::check("weight", weight, weight.shape, kFloats);
    return {weight.array, weight.strides[by_rows ? 0 : 1], WeightFormat::kRowMajor, !by_rows};
  }
};

// -> [k, n] in float32
struct Unpack {
  PackedWeight weight;

  void run(Context& context) const {
    packed_format(weight.format);
    UnpackArgs a{weight.read(context), weight.k, weight.n};
    a.out = context.output({a.k, a.n}, DType::kFloat32);
    if (a.out) context.launch(&a);
  }
};

}  // namespace pf
