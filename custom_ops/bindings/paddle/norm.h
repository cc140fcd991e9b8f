// The custom ops for RMSNorm and LayerNorm.
#pragma once

#include "api/norm.h"
#include "bindings/paddle/registry.h"

namespace pf::custom_op {

inline const Names kNormAttrs{"eps: float", "weight_offset: float", "centred: bool"};

}  // namespace pf::custom_op

PD_BUILD_OP(paddle_fusion_norm)
    .Inputs({"X", Optional("Weight"), Optional("Bias")})
    .Outputs({"Out"})
    .Attrs(Names(kNormAttrs))
    .SetKernelFn(kernel<pf::Norm>)
    .PF_OUTPUTS_LIKE_INPUTS(0);
PD_BUILD_GRAD_OP(paddle_fusion_norm)
    .Inputs({"X", Optional("Weight"), Optional("Bias"), Grad("Out")})
    .Outputs({Grad("X"), Grad(Optional("Weight")), Grad(Optional("Bias"))})
    .Attrs(Names(kNormAttrs))
    .SetKernelFn(kernel<pf::NormGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_norm);

PD_BUILD_OP(paddle_fusion_add_norm)
    .Inputs({"X", "Residual", Optional("Weight"), Optional("Bias")})
    .Outputs({"Out", "Sum"})
    .Attrs(Names(kNormAttrs))
    .SetKernelFn(kernel<pf::AddNorm>)
    .PF_OUTPUTS_LIKE_INPUTS(0, 0);
// Keeping Residual for its dtype costs nothing in a transformer: it is the Sum of the norm before.
PD_BUILD_GRAD_OP(paddle_fusion_add_norm)
    .Inputs({"Sum", "Residual", Optional("Weight"), Optional("Bias"), Grad("Out"), Grad("Sum")})
    .Outputs({Grad("X"), Grad("Residual"), Grad(Optional("Weight")), Grad(Optional("Bias"))})
    .Attrs(Names(kNormAttrs))
    .SetKernelFn(kernel<pf::AddNormGrad>)
    .PF_OUTPUTS_LIKE_INPUTS(0, 1, 2, 3);
PF_NO_SECOND_GRADIENT(paddle_fusion_add_norm);
