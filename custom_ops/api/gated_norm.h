// RMSNorm times the SiLU of a gate, which follows linear attention.
#pragma once

#include "api/context.h"

namespace pf {

// out = x / sqrt(mean(x^2) + eps) * weight * silu(gate)
struct GatedNormArgs {
  Array x, gate, out;  // [rows, width]
  Array weight;        // [width], optional
  int64_t rows, width;
  float eps;
};

struct GatedNormGradArgs {
  GatedNormArgs forward;  // its `out` holds the incoming gradient
  Array x_grad, gate_grad, weight_grad;
};

struct GatedNorm {
  Tensor x, gate, weight;
  float eps;

  GatedNormArgs read_inputs(Context& context) const {
    const Shape& shape = shape_of("x", x, 1);
    GatedNormArgs a{};
    a.rows = shape.rows();
    a.width = shape.last();
    a.eps = eps;
    a.x = context.read("x", x, shape);
    a.gate = context.read("gate", gate, shape);
    a.weight = context.read_optional("weight", weight, {a.width});
    return a;
  }

  void run(Context& context) const {
    GatedNormArgs a = read_inputs(context);
    a.out = context.output(x.shape, a.x.dtype);
    context.launch(&a);
  }
};

// -> the gradients of x, gate and weight
struct GatedNormGrad {
  GatedNorm forward;
  Gradient out_grad;

  void run(Context& context) const {
    GatedNormGradArgs grad{forward.read_inputs(context)};
    GatedNormArgs& a = grad.forward;
    a.out = context.read_or_zeros("out_grad", out_grad, forward.x.shape, a.x.dtype);
    grad.x_grad = context.output(forward.x.shape, a.x.dtype);
    grad.gate_grad = context.output(forward.x.shape, a.gate.dtype);
    grad.weight_grad = context.output_gradient("weight", forward.weight, {a.width});
    context.launch(&grad);
  }
};

}  // namespace pf
