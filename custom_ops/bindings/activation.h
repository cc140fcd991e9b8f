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

// All but `out`. Without `up`, x is [gate | up].
inline ActivationArgs read_gated(const Call& call, const Tensor& x, const Tensor* up,
                                 const std::string& activation) {
  const Shape shape = shape_of("x", x, 1);
  require(up || shape.back() % 2 == 0, "x has shape ", shape, "; expected an even last axis, [gate | up]");
  const int64_t width = up ? shape.back() : shape.back() / 2;
  const Array gate = call.read("x", x, shape);
  return {gate,
          up ? call.read("up", *up, shape) : gate + width,
          {},
          {},
          rows_of(shape),
          width,
          shape.back(),
          activation_named(activation)};
}

inline Tensors gate(const Tensor& x, const Tensor* up, const std::string& activation) {
  Call call(x);
  ActivationArgs a = read_gated(call, x, up, activation);
  a.out = call.make(with_last(x.shape(), a.width), a.x.dtype);
  return launch(call, a);
}

inline Tensors gate_grad(const Tensor& x, const Tensor* up, const Tensor& out_grad,
                         const std::string& activation) {
  Call call(x);
  ActivationGradArgs a{read_gated(call, x, up, activation)};
  a.forward.out =
      call.read_incoming("out_grad", out_grad, with_last(x.shape(), a.forward.width), a.forward.x.dtype);
  a.x_grad = call.make(x.shape(), a.forward.x.dtype);
  a.up_grad = up ? call.make(x.shape(), a.forward.up.dtype) : a.x_grad + a.forward.width;
  return launch(call, a);
}

inline Tensors gated(const Tensor& x, const Tensor& up, const std::string& activation) {
  return gate(x, &up, activation);
}
inline Tensors gated_grad(const Tensor& x, const Tensor& up, const Tensor& out_grad,
                          const std::string& activation) {
  return gate_grad(x, &up, out_grad, activation);
}

inline Tensors gated_merged(const Tensor& x, const std::string& activation) {
  return gate(x, nullptr, activation);
}
inline Tensors gated_merged_grad(const Tensor& x, const Tensor& out_grad, const std::string& activation) {
  return gate_grad(x, nullptr, out_grad, activation);
}
inline Shapes gated_merged_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  const Shape& x = inputs.at(0);
  return {x.empty() || x.back() < 0 ? x : with_last(x, x.back() / 2)};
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
  a.forward.out = call.read_incoming("out_grad", out_grad, x.shape(), a.forward.x.dtype);
  a.x_grad = call.make(x.shape(), a.forward.x.dtype);
  a.bias_grad = call.make_gradient("bias", bias, {a.forward.width});
  return launch(call, a);
}

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_gated)
    .Inputs({"X", "Up"})
    .Outputs({"Out"})
    .Attrs({"activation: std::string"})
    .SetKernelFn(PD_KERNEL(gated))
    .PF_OUTPUTS_LIKE_INPUTS(0);
PD_BUILD_GRAD_OP(paddle_fusion_gated)
    .Inputs({"X", "Up", Grad("Out")})
    .Outputs({Grad("X"), Grad("Up")})
    .Attrs({"activation: std::string"})
    .SetKernelFn(PD_KERNEL(gated_grad));
PF_NO_SECOND_GRADIENT(paddle_fusion_gated);

PD_BUILD_OP(paddle_fusion_gated_merged)
    .Inputs({"X"})
    .Outputs({"Out"})
    .Attrs({"activation: std::string"})
    .SetKernelFn(PD_KERNEL(gated_merged))
    .SetInferShapeFn(gated_merged_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PD_BUILD_GRAD_OP(paddle_fusion_gated_merged)
    .Inputs({"X", Grad("Out")})
    .Outputs({Grad("X")})
    .Attrs({"activation: std::string"})
    .SetKernelFn(PD_KERNEL(gated_merged_grad));
PF_NO_SECOND_GRADIENT(paddle_fusion_gated_merged);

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
