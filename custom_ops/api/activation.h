// SwiGLU, GeGLU and bias + activation.
#pragma once

#include "api/array.h"

namespace pf {

enum class Activation : int32_t { kIdentity, kGelu, kGeluTanh, kQuickGelu, kSilu, kRelu };

// out = activation(x + bias) * up, with at most one of bias and up
struct ActivationArgs {
  Array x, up;  // [rows, width], rows `stride` apart: [gate | up] is one tensor with twice the stride
  Array bias;   // [width]
  Array out;    // [rows, width], contiguous
  int64_t rows, width, stride;
  Activation activation;
};

struct ActivationGradArgs {
  ActivationArgs forward;  // its `out` holds the incoming gradient
  Array x_grad, up_grad;   // laid out as x and up
  Array bias_grad;
};

}  // namespace pf
