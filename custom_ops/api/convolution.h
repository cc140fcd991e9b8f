// The short causal convolution, channel by channel, that comes before linear attention.
#pragma once

#include "api/sequences.h"

namespace pf {

// With e = [state; x] along the tokens:  out[t] = activation(bias + sum_j weight[:, j] e[t + j])
struct ConvolutionArgs {
  Array x, out;            // [rows, channels]
  Array weight, bias;      // [channels, width]; [channels], optional
  Array state, new_state;  // [sequences, width - 1, channels]: e's first rows, optional, and its last
  Sequences sequences;
  int64_t channels, width;
  bool silu;
};

struct ConvolutionGradArgs {
  ConvolutionArgs forward;  // its `out` and `new_state` hold the incoming gradients; the second is optional
  Array x_grad, weight_grad, bias_grad, state_grad;
};

// -> out, and the state after each sequence
struct CausalConv1d {
  Tensor x, weight, bias, state, offsets;
  bool silu;

  ConvolutionArgs read_inputs(Context& context) const {
    ConvolutionArgs a{};
    a.sequences = read_sequences(context, shape_of("x", x, 3, 3), offsets);
    a.channels = x.shape[2];
    a.width = shape_of("weight", weight, 2, 2)[1];
    require(a.width > 1, "weight has shape ", weight.shape, "; expected a width of at least 2");
    a.silu = silu;
    a.x = context.read("x", x, x.shape);
    a.weight = context.read("weight", weight, {a.channels, a.width});
    a.bias = context.read_optional("bias", bias, {a.channels});
    a.state = context.read_optional("state", state, state_shape(a));
    return a;
  }

  static Shape state_shape(const ConvolutionArgs& a) { return {a.sequences.count, a.width - 1, a.channels}; }

  void run(Context& context) const {
    ConvolutionArgs a = read_inputs(context);
    a.out = context.output(x.shape, a.x.dtype);
    a.new_state = context.output(state_shape(a), a.x.dtype);
    context.launch(&a);
  }
};

// -> the gradients of x, weight, bias and the state
struct CausalConv1dGrad {
  CausalConv1d forward;
  Gradient out_grad, new_state_grad;

  void run(Context& context) const {
    ConvolutionGradArgs grad{forward.read_inputs(context)};
    ConvolutionArgs& a = grad.forward;
    const Shape states = CausalConv1d::state_shape(a);
    a.out = context.read_or_zeros("out_grad", out_grad, forward.x.shape, a.x.dtype);
    a.new_state = context.read_optional("state_grad", new_state_grad, states, {a.x.dtype});
    grad.x_grad = context.output(forward.x.shape, a.x.dtype);
    grad.weight_grad = context.output(forward.weight.shape, a.weight.dtype);
    grad.bias_grad = context.output_gradient("bias", forward.bias, {a.channels});
    grad.state_grad = context.output_gradient("state", forward.state, states);
    context.launch(&grad);
  }
};

}  // namespace pf
