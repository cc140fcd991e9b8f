// The gated delta rule.
#pragma once

#include "api/sequences.h"

namespace pf {

// For each token:  S = exp(g) S;  S += k (beta (v - S^T k))^T;  out = S^T q * scale
struct DeltaRuleArgs {
  Array q, k;          // [rows, key_heads, key_dim]
  Array v, out;        // [rows, heads, value_dim]
  Array g, beta;       // [rows, heads]
  const float* state;  // [sequences, heads, key_dim, value_dim]; null for zeros
  float* new_state;
  Sequences sequences;
  int64_t key_heads, heads, key_dim, value_dim;
  float scale;
  bool normalize_qk;

  int64_t state_size() const { return key_dim * value_dim; }
};

struct DeltaRuleGradArgs {
  DeltaRuleArgs forward;  // its `out` and `new_state` hold the incoming gradients; the second may be null
  Array q_grad, k_grad, v_grad, g_grad, beta_grad;
  float* state_grad;  // null if there is no state
};

// -> out, and the state after each sequence
struct GatedDeltaRule {
  Tensor q, k, v, g, beta, state, offsets;
  float scale;
  bool normalize_qk;

  DeltaRuleArgs read_inputs(Context& context) const {
    const Shape& keys = shape_of("q", q, 4, 4);
    const Shape values{keys[0], keys[1], shape_of("v", v, 4, 4)[2], v.shape[3]};
    DeltaRuleArgs a{};
    a.sequences = read_sequences(context, keys, offsets);
    a.key_heads = keys[2], a.key_dim = keys[3], a.heads = values[2], a.value_dim = values[3];
    require(!values.is_empty() && a.heads % a.key_heads == 0, "v has shape ", v.shape,
            "; expected a multiple of ", a.key_heads, " heads, and no empty axis");
    a.scale = scale;
    a.normalize_qk = normalize_qk;
    a.q = context.read("q", q, keys);
    a.k = context.read("k", k, keys);
    a.v = context.read("v", v, values);
    a.g = context.read("g", g, {keys[0], keys[1], a.heads});
    a.beta = context.read("beta", beta, g.shape);
    a.state = state ? context.read_floats("state", state, state_shape(a)) : nullptr;
    return a;
  }

  static Shape state_shape(const DeltaRuleArgs& a) {
    return {a.sequences.count, a.heads, a.key_dim, a.value_dim};
  }

  void run(Context& context) const {
    DeltaRuleArgs a = read_inputs(context);
    a.out = context.output(v.shape, a.q.dtype);
    a.new_state = context.output_floats(state_shape(a));
    context.launch(&a);
  }
};

// -> the gradients of q, k, v, g, beta and the state
struct GatedDeltaRuleGrad {
  GatedDeltaRule forward;
  Gradient out_grad, new_state_grad;

  void run(Context& context) const {
    DeltaRuleGradArgs grad{forward.read_inputs(context)};
    DeltaRuleArgs& a = grad.forward;
    const Shape states = GatedDeltaRule::state_shape(a);
    a.out = context.read_or_zeros("out_grad", out_grad, forward.v.shape, a.q.dtype);
    a.new_state = new_state_grad ? context.read_floats("state_grad", new_state_grad, states) : nullptr;
    grad.q_grad = context.output(forward.q.shape, a.q.dtype);
    grad.k_grad = context.output(forward.q.shape, a.k.dtype);
    grad.v_grad = context.output(forward.v.shape, a.v.dtype);
    grad.g_grad = context.output(forward.g.shape, a.g.dtype);
    grad.beta_grad = context.output(forward.g.shape, a.beta.dtype);
    grad.state_grad = as_floats(context.output_gradient("state", forward.state, states));
    context.launch(&grad);
  }
};

}  // namespace pf
