// RMSNorm and LayerNorm, alone or after a residual add.
#pragma once

#include "api/context.h"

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

struct NormOptions {
  float eps, weight_offset;
  bool centred;

  // Completes the arguments of either kernel.
  template <class Args>
  void launch(Context& context, Args& a, const Shape& shape) const {
    a.rows = shape.rows();
    a.width = shape.last();
    a.eps = eps;
    a.weight_offset = weight_offset;
    a.centred = centred;
    context.launch(&a);
  }
};

// -> out, and the sum if there is a residual
inline void run_norm(Context& context, const Tensor& x, const Tensor& residual, const Tensor& weight,
                     const Tensor& bias, const NormOptions& options) {
  const Shape& shape = shape_of("x", x, 1);
  const Shape channels{shape.last()};
  NormArgs a{};
  a.x = context.read("x", x, shape);
  a.residual = context.read_optional("residual", residual, shape);
  a.weight = context.read_optional("weight", weight, channels);
  a.bias = context.read_optional("bias", bias, channels);
  a.out = context.output(shape, a.x.dtype);
  if (residual) a.sum = context.output(shape, a.x.dtype);
  options.launch(context, a, shape);
}

struct Norm {
  Tensor x, weight, bias;
  NormOptions options;

  void run(Context& context) const { run_norm(context, x, {}, weight, bias, options); }
};

struct AddNorm {
  Tensor x, residual, weight, bias;
  NormOptions options;

  void run(Context& context) const {
    require(bool(residual), "residual is missing");
    run_norm(context, x, residual, weight, bias, options);
  }
};

// -> the gradients of x, residual if there is one, weight and bias
struct AddNormGrad {
  Tensor sum, residual, weight, bias;  // of residual, only the dtype is read
  Gradient out_grad, sum_grad;
  NormOptions options;

  void run(Context& context) const {
    const Shape& shape = shape_of("x", sum, 1);
    const Shape channels{shape.last()};
    NormGradArgs a{};
    a.x = context.read("x", sum, shape);
    a.weight = context.read_optional("weight", weight, channels);
    a.out_grad = context.read_or_zeros("out_grad", out_grad, shape, a.x.dtype);
    a.sum_grad = context.read_optional("sum_grad", sum_grad, shape, {a.x.dtype});
    a.x_grad = context.output(shape, a.x.dtype);
    if (residual) a.residual_grad = context.output_gradient("residual", residual, shape);
    a.weight_grad = context.output_gradient("weight", weight, channels);
    a.bias_grad = context.output_gradient("bias", bias, channels);
    options.launch(context, a, shape);
  }
};

struct NormGrad {
  Norm forward;
  Gradient out_grad;

  void run(Context& context) const {
    AddNormGrad{forward.x, {}, forward.weight, forward.bias, out_grad, {}, forward.options}.run(context);
  }
};

}  // namespace pf
