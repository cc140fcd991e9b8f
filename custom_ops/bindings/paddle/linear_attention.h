// The custom ops of a linear-attention layer: its convolution, the gated delta rule, and its gated norm.
#pragma once

#include "api/convolution.h"
#include "api/delta_rule.h"
#include "api/gated_norm.h"
#include "bindings/paddle/registry.h"

namespace pf::custom_op {

// One for each sequence. An absent input has no sizes.
inline int64_t count_of_states(const Sizes& first, const Sizes& offsets) {
  return offsets.empty() ? first.at(0) : offsets[0] < 0 ? -1 : offsets[0] - 1;
}

inline Shapes delta_rule_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  const Sizes &q = inputs.at(0), &v = inputs.at(2);
  return {v, {count_of_states(q, inputs.at(6)), v.at(2), q.at(3), v.at(3)}};
}

inline Shapes convolution_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  const Sizes& x = inputs.at(0);
  return {x, {count_of_states(x, inputs.at(4)), inputs.at(1).at(1) - 1, x.at(2)}};
}

inline const Names kDeltaRuleAttrs{"scale: float", "normalize_qk: bool"};

}  // namespace pf::custom_op

PD_BUILD_OP(paddle_fusion_gated_delta_rule)
    .Inputs({"Q", "K", "V", "G", "Beta", Optional("State"), Optional("Offsets")})
    .Outputs({"Out", "NewState"})
    .Attrs(Names(kDeltaRuleAttrs))
    .SetKernelFn(kernel<pf::GatedDeltaRule>)
    .SetInferShapeFn(delta_rule_shapes)
    .SetInferDtypeFn(dtypes_with_statistics<1>);
PD_BUILD_GRAD_OP(paddle_fusion_gated_delta_rule)
    .Inputs({"Q", "K", "V", "G", "Beta", Optional("State"), Optional("Offsets"), Grad("Out"),
             Grad("NewState")})
    .Outputs({Grad("Q"), Grad("K"), Grad("V"), Grad("G"), Grad("Beta"), Grad(Optional("State"))})
    .Attrs(Names(kDeltaRuleAttrs))
    .SetKernelFn(kernel<pf::GatedDeltaRuleGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_gated_delta_rule);

PD_BUILD_OP(paddle_fusion_causal_conv1d)
    .Inputs({"X", "Weight", Optional("Bias"), Optional("State"), Optional("Offsets")})
    .Outputs({"Out", "NewState"})
    .Attrs({"silu: bool"})
    .SetKernelFn(kernel<pf::CausalConv1d>)
    .SetInferShapeFn(convolution_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0, 0>);
PD_BUILD_GRAD_OP(paddle_fusion_causal_conv1d)
    .Inputs({"X", "Weight", Optional("Bias"), Optional("State"), Optional("Offsets"), Grad("Out"),
             Grad("NewState")})
    .Outputs({Grad("X"), Grad("Weight"), Grad(Optional("Bias")), Grad(Optional("State"))})
    .Attrs({"silu: bool"})
    .SetKernelFn(kernel<pf::CausalConv1dGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_causal_conv1d);

PD_BUILD_OP(paddle_fusion_gated_norm)
    .Inputs({"X", "Gate", Optional("Weight")})
    .Outputs({"Out"})
    .Attrs({"eps: float"})
    .SetKernelFn(kernel<pf::GatedNorm>)
    .PF_OUTPUTS_LIKE_INPUTS(0);
PD_BUILD_GRAD_OP(paddle_fusion_gated_norm)
    .Inputs({"X", "Gate", Optional("Weight"), Grad("Out")})
    .Outputs({Grad("X"), Grad("Gate"), Grad(Optional("Weight"))})
    .Attrs({"eps: float"})
    .SetKernelFn(kernel<pf::GatedNormGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_gated_norm);
