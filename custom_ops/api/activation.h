// SwiGLU, GeGLU and bias + activation.
#pragma once

#include <string_view>

#include "api/context.h"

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

inline Activation activation_named(std::string_view name) {
  constexpr std::string_view kInOrder[] = {"identity", "gelu", "gelu_tanh", "quick_gelu", "silu", "relu"};
  const auto found = std::find(std::begin(kInOrder), std::end(kInOrder), name);
  require(found != std::end(kInOrder), "activation is '", name, "', which is unknown");
  return static_cast<Activation>(found - kInOrder);
}

// activation(x) * up. Without `up`, x is [gate | up].
struct Gated {
  Tensor x, up;
  std::string_view activation;

  ActivationArgs read_inputs(Context& context) const {
    const Shape& shape = shape_of("x", x, 1);
    require(up || shape.last() % 2 == 0, "x has shape ", shape, "; expected an even last axis, [gate | up]");
    ActivationArgs a{};
    a.rows = shape.rows();
    a.width = up ? shape.last() : shape.last() / 2;
    a.stride = shape.last();
    a.activation = activation_named(activation);
    a.x = context.read("x", x, shape);
    a.up = up ? context.read("up", up, shape) : a.x + a.width;
    return a;
  }

  void run(Context& context) const {
    ActivationArgs a = read_inputs(context);
    a.out = context.output(x.shape.with_last(a.width), a.x.dtype);
    context.launch(&a);
  }
};

struct GatedGrad {
  Gated forward;
  Gradient out_grad;

  void run(Context& context) const {
    ActivationGradArgs grad{forward.read_inputs(context)};
    ActivationArgs& a = grad.forward;
    const Shape& shape = forward.x.shape;
    a.out = context.read_or_zeros("out_grad", out_grad, shape.with_last(a.width), a.x.dtype);
    grad.x_grad = context.output(shape, a.x.dtype);
    grad.up_grad = forward.up ? context.output(shape, a.up.dtype) : grad.x_grad + a.width;
    context.launch(&grad);
  }
};

struct GatedMerged {
  Tensor x;
  std::string_view activation;

  void run(Context& context) const { Gated{x, {}, activation}.run(context); }
};

struct GatedMergedGrad {
  GatedMerged forward;
  Gradient out_grad;

  void run(Context& context) const { GatedGrad{{forward.x, {}, forward.activation}, out_grad}.run(context); }
};

struct BiasAct {
  Tensor x, bias;
  std::string_view activation;

  ActivationArgs read_inputs(Context& context) const {
    const Shape& shape = shape_of("x", x, 1);
    ActivationArgs a{};
    a.rows = shape.rows();
    a.width = a.stride = shape.last();
    a.activation = activation_named(activation);
    a.x = context.read("x", x, shape);
    a.bias = context.read_optional("bias", bias, {a.width});
    return a;
  }

  void run(Context& context) const {
    ActivationArgs a = read_inputs(context);
    a.out = context.output(x.shape, a.x.dtype);
    context.launch(&a);
  }
};

struct BiasActGrad {
  BiasAct forward;
  Gradient out_grad;

  void run(Context& context) const {
    ActivationGradArgs grad{forward.read_inputs(context)};
    ActivationArgs& a = grad.forward;
    a.out = context.read_or_zeros("out_grad", out_grad, forward.x.shape, a.x.dtype);
    grad.x_grad = context.output(forward.x.shape, a.x.dtype);
    grad.bias_grad = context.output_gradient("bias", forward.bias, {a.width});
    context.launch(&grad);
  }
};

}  // namespace pf
