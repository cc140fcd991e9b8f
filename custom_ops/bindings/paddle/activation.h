// The custom ops for gated activations, and for bias + activation.
#pragma once

#include "api/activation.h"
#include "bindings/paddle/registry.h"

namespace pf::custom_op {

inline Shapes gated_merged_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  const Sizes& x = inputs.at(0);
  return {x.empty() || x.back() < 0 ? x : with_last(x, x.back() / 2)};
}

}  // namespace pf::custom_op

PD_BUILD_OP(paddle_fusion_gated)
    .Inputs({"X", "Up"})
    .Outputs({"Out"})
    .Attrs({"activation: std::string"})
    .SetKernelFn(kernel<pf::Gated>)
    .PF_OUTPUTS_LIKE_INPUTS(0);
PD_BUILD_GRAD_OP(paddle_fusion_gated)
    .Inputs({"X", "Up", Grad("Out")})
    .Outputs({Grad("X"), Grad("Up")})
    .Attrs({"activation: std::string"})
    .SetKernelFn(kernel<pf::GatedGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_gated);

PD_BUILD_OP(paddle_fusion_gated_merged)
    .Inputs({"X"})
    .Outputs({"Out"})
    .Attrs({"activation: std::string"})
    .SetKernelFn(kernel<pf::GatedMerged>)
    .SetInferShapeFn(gated_merged_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PD_BUILD_GRAD_OP(paddle_fusion_gated_merged)
    .Inputs({"X", Grad("Out")})
    .Outputs({Grad("X")})
    .Attrs({"activation: std::string"})
    .SetKernelFn(kernel<pf::GatedMergedGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_gated_merged);

PD_BUILD_OP(paddle_fusion_bias_act)
    .Inputs({"X", Optional("Bias")})
    .Outputs({"Out"})
    .Attrs({"activation: std::string"})
    .SetKernelFn(kernel<pf::BiasAct>)
    .PF_OUTPUTS_LIKE_INPUTS(0);
PD_BUILD_GRAD_OP(paddle_fusion_bias_act)
    .Inputs({"X", Optional("Bias"), Grad("Out")})
    .Outputs({Grad("X"), Grad(Optional("Bias"))})
    .Attrs({"activation: std::string"})
    .SetKernelFn(kernel<pf::BiasActGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_bias_act);
