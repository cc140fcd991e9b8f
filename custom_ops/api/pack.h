// Converting a weight to a packed format, and back.
#pragma once

#include "api/matrix.h"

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

}  // namespace pf
