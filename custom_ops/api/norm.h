// RMSNorm and LayerNorm, alone or after a residual add.
#pragma once

#include "api/array.h"

namespace pf {

// sum = x + residual;  out = (sum - mean) / sqrt(variance + eps) * (weight + weight_offset) + bias
struct NormArgs {
  Array x, residual;   // [rows, width]; residual is optional
  Array weight, bias;  // [width], optional; an absent weight is 1
  Array out, sum;      // [rows, width] in x's dtype; sum is present with residual
  int64_t rows, width;
  float eps, weight_offset;
  bool centred;  // false takes the mean as 0: RMSNorm
};

struct NormGradArgs {
  Array x, weight;               // x is what was normalised: the sum, if there was a residual
  Array out_grad, sum_grad;      // in x's dtype; sum_grad is optional
  Array x_grad, residual_grad;   // the same values, each in its own dtype; residual_grad is optional
  Array weight_grad, bias_grad;  // [width], optional
  int64_t rows, width;
  float eps, weight_offset;
  bool centred;
};

}  // namespace pf
