// Linear layers.
#pragma once

#include "api/activation.h"
#include "api/matrix.h"

namespace pf {

struct LinearPart {
  Matrix weight;  // [k, n]
  Array bias;     // [n], optional
  int64_t n;
};

// out = activation([x weight + bias for each part, side by side]) + residual
struct LinearArgs {
  Matrix x;  // [m, k], in WeightFormat::kRowMajor
  int64_t m, k;
  const LinearPart* parts;
  int32_t part_count;
  Array out;
  int64_t out_stride;
  Array residual = {};  // laid out as out, which it may be; optional
  Activation activation = Activation::kIdentity;
  bool gated = false;  // two equal parts: activation(first) * second
};

}  // namespace pf
