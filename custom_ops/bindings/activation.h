// SwiGLU, GeGLU and bias + activation.
#pragma once

#include "bindings/launch.h"
#include "bindings/registry.h"

namespace pf::bindings {

inline Activation activation_named(const std::string& name) {
  constexpr const char* kInOrder[] = {"identity", "gelu", "gelu_tanh", "quick_gelu", "silu", "relu"};
  const auto found = std::find(std::begin(kInOrder), std::end(kInOrder), name);
  require(found != std::end(kInOrder), "activation is '", name, "', which is unknown");
  return static_cast<Activation>(found - kInOrder);
}

// If `merged`, x is [gate | up]. An absent `up` would not say so: Paddle drops an empty optional input.
inline Shapes gated_shape(const Shape& x, const MaybeShape&, bool merged, const std::string&) {
  return {!merged || x.empty() || x.back() < 0 ? x : with_last(x, x.back() / 2)};
}

// All but `out`.
inline ActivationArgs read_gated(const Call& call, const Tensor& x, const MaybeTensor& up, bool merged,
                                 const std::string& activation) {
  const Shape shape = shape_of("x", x, 1);
  require(merged ? !present(up) : present(up) || x.numel() == 0, "up must be given unless x is merged");
  require(!merged || shape.back() % 2 == 0, "x has shape ", shape,
          "; expected an even last axis, [gate | up]");
  const int64_t width = merged ? shape.back() / 2 : shape.back();
  const Array gate = call.read("x", x, shape);
  return {gate,
          merged ? gate + width : call.read("up", up, shape),
          {},
          {},
          rows_of(shape),
          width,
          shape.back(),
          activation_named(activation)};
}

inline Tensors gated(const Tensor& x, const MaybeTensor& up, bool merged, const std::string& activation) {
  Call call(x);
  ActivationArgs a = read_gated(call, x, up, merged, activation);
  a.out = call.make(with_last(x.shape(), a.width), a.x.dtype);
  return launch(call, a);
}

inline Tensors gated_grad(const Tensor& x, const MaybeTensor& up, const Tensor& out_grad, bool merged,
                          const std::string& activation) {
  Call call(x);
  ActivationGradArgs a{read_gated(call, x, up, merged, activation)};
  a.forward.out = call.read("out_grad", out_grad, with_last(x.shape(), a.forward.width), {a.forward.x.dtype});
  a.x_grad = call.make(x.shape(), a.forward.x.dtype);
  a.up_grad = call.make_gradient("up", up, x.shape());
  if (merged) a.up_grad = a.x_grad + a.forward.width;
  return launch(call, a);
}

inline ActivationArgs read_biased(const Call& call, const Tensor& x, const MaybeTensor& bias,
                                  const std::string& activation) {
  const Shape shape = shape_of("x", x, 1);
  const int64_t width = shape.back();
  return {call.read("x", x, shape),    {}, call.read("bias", bias, {width}), {}, rows_of(shape), width, width,
          activation_named(activation)};
}

inline Tensors bias_act(const Tensor& x, const MaybeTensor& bias, const std::string& activation) {
  Call call(x);
  ActivationArgs a = read_biased(call, x, bias, activation);
  a.out = call.make(x.shape(), a.x.dtype);
  return launch(call, a);
}

inline Tensors bias_act_grad(const Tensor& x, const MaybeTensor& bias, const Tensor& out_grad,
                             const std::string& activation) {
  Call call(x);
  ActivationGradArgs a{read_biased(call, x, bias, activation)};
  a.forward.out = call.read("out_grad", out_grad, x.shape(), {a.forward.x.dtype});
  a.x_grad = call.make(x.shape(), a.forward.x.dtype);
  a.bias_grad = call.make_gradient("bias", bias, {a.forward.width});
  return launch(call, a);
}

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_gated)
    .Inputs({"X", Optional("Up")})
    .Outputs({"Out"})
    .Attrs({"merged: bool", "activation: std::string"})
    .SetKernelFn(PD_KERNEL(gated))
    .SetInferShapeFn(PD_INFER_SHAPE(gated_shape))
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PD_BUILD_GRAD_OP(paddle_fusion_gated)
    .Inputs({"X", Optional("Up"), Grad("Out")})
    .Outputs({Grad("X"), Grad(Optional("Up"))})
    .Attrs({"merged: bool", "activation: std::string"})
    .SetKernelFn(PD_KERNEL(gated_grad));
PF_NO_SECOND_GRADIENT(paddle_fusion_gated);

PD_BUILD_OP(paddle_fusion_bias_act)
    .Inputs({"X", Optional("Bias")})
    .Outputs({"Out"})
    .Attrs({"activation: std::string"})
    .SetKernelFn(PD_KERNEL(bias_act))
    .PF_OUTPUTS_LIKE_INPUTS(0);
PD_BUILD_GRAD_OP(paddle_fusion_bias_act)
    .Inputs({"X", Optional("Bias"), Grad("Out")})
    .Outputs({Grad("X"), Grad(Optional("Bias"))})
    .Attrs({"activation: std::string"})
    .SetKernelFn(PD_KERNEL(bias_act_grad));
PF_NO_SECOND_GRADIENT(paddle_fusion_bias_act);
