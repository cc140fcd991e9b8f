// RMSNorm and LayerNorm, alone or after a residual add.
#pragma once

#include "bindings/launch.h"
#include "bindings/registry.h"

namespace pf::bindings {

inline Tensors normalise(const Tensor& x, const MaybeTensor& residual, const MaybeTensor& weight,
                         const MaybeTensor& bias, float eps, float weight_offset, bool centred) {
  Call call(x);
  const Shape shape = shape_of("x", x, 1), channels{shape.back()};
  NormArgs a{call.read("x", x, shape), call.read("residual", residual, shape),
             call.read("weight", weight, channels), call.read("bias", bias, channels)};
  a.out = call.make(shape, a.x.dtype);
  if (present(residual)) a.sum = call.make(shape, a.x.dtype);
  a.rows = rows_of(shape), a.width = shape.back();
  a.eps = eps, a.weight_offset = weight_offset, a.centred = centred;
  return launch(call, a);
}

inline Tensors normalise_grad(const Tensor& sum, const MaybeTensor& residual, const MaybeTensor& weight,
                              const MaybeTensor& bias, const Tensor& out_grad, const MaybeTensor& sum_grad,
                              float eps, float weight_offset, bool centred) {
  Call call(sum);
  const Shape shape = shape_of("x", sum, 1), channels{shape.back()};
  NormGradArgs a{call.read("x", sum, shape), call.read("weight", weight, channels)};
  a.out_grad = call.read_incoming("out_grad", out_grad, shape, a.x.dtype);
  a.sum_grad = call.read("sum_grad", sum_grad, shape, {a.x.dtype});
  a.x_grad = call.make(shape, a.x.dtype);
  if (present(residual)) a.residual_grad = call.make_gradient("residual", residual, shape);
  a.weight_grad = call.make_gradient("weight", weight, channels);
  a.bias_grad = call.make_gradient("bias", bias, channels);
  a.rows = rows_of(shape), a.width = shape.back();
  a.eps = eps, a.weight_offset = weight_offset, a.centred = centred;
  return launch(call, a);
}

inline Tensors norm(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias, float eps,
                    float weight_offset, bool centred) {
  return normalise(x, paddle::none, weight, bias, eps, weight_offset, centred);
}

inline Tensors norm_grad(const Tensor& x, const MaybeTensor& weight, const MaybeTensor& bias,
                         const Tensor& out_grad, float eps, float weight_offset, bool centred) {
  return normalise_grad(x, paddle::none, weight, bias, out_grad, paddle::none, eps, weight_offset, centred);
}

inline Tensors add_norm(const Tensor& x, const Tensor& residual, const MaybeTensor& weight,
                        const MaybeTensor& bias, float eps, float weight_offset, bool centred) {
  require(residual.defined(), "residual is missing");
  return normalise(x, residual, weight, bias, eps, weight_offset, centred);
}

inline Tensors add_norm_grad(const Tensor& sum, const Tensor& residual, const MaybeTensor& weight,
                             const MaybeTensor& bias, const Tensor& out_grad, const Tensor& sum_grad,
                             float eps, float weight_offset, bool centred) {
  return normalise_grad(sum, residual, weight, bias, out_grad, sum_grad, eps, weight_offset, centred);
}

inline const Names kNormAttrs{"eps: float", "weight_offset: float", "centred: bool"};

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_norm)
    .Inputs({"X", Optional("Weight"), Optional("Bias")})
    .Outputs({"Out"})
    .Attrs(Names(kNormAttrs))
    .SetKernelFn(PD_KERNEL(norm))
    .PF_OUTPUTS_LIKE_INPUTS(0);
PD_BUILD_GRAD_OP(paddle_fusion_norm)
    .Inputs({"X", Optional("Weight"), Optional("Bias"), Grad("Out")})
    .Outputs({Grad("X"), Grad(Optional("Weight")), Grad(Optional("Bias"))})
    .Attrs(Names(kNormAttrs))
    .SetKernelFn(PD_KERNEL(norm_grad));
PF_NO_SECOND_GRADIENT(paddle_fusion_norm);

PD_BUILD_OP(paddle_fusion_add_norm)
    .Inputs({"X", "Residual", Optional("Weight"), Optional("Bias")})
    .Outputs({"Out", "Sum"})
    .Attrs(Names(kNormAttrs))
    .SetKernelFn(PD_KERNEL(add_norm))
    .PF_OUTPUTS_LIKE_INPUTS(0, 0);
// Keeping Residual for its dtype costs nothing in a transformer: it is the Sum of the norm before.
PD_BUILD_GRAD_OP(paddle_fusion_add_norm)
    .Inputs({"Sum", "Residual", Optional("Weight"), Optional("Bias"), Grad("Out"), Grad("Sum")})
    .Outputs({Grad("X"), Grad("Residual"), Grad(Optional("Weight")), Grad(Optional("Bias"))})
    .Attrs(Names(kNormAttrs))
    .SetKernelFn(PD_KERNEL(add_norm_grad))
    .PF_OUTPUTS_LIKE_INPUTS(0, 1, 2, 3);
PF_NO_SECOND_GRADIENT(paddle_fusion_add_norm);
