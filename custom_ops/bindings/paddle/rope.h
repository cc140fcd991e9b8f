// The custom ops for rotary embedding.
#pragma once

#include "api/rope.h"
#include "bindings/paddle/registry.h"

namespace pf::custom_op {

inline MergedHeads counts_in(const Attributes& attrs) {
  return {paddle::any_cast<int>(attrs.at(0)), paddle::any_cast<int>(attrs.at(1)),
          paddle::any_cast<int>(attrs.at(2))};
}
inline Shapes rope_qkv_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attrs) {
  Shapes shapes;
  for (int part = 0; part < 3; ++part)
    shapes.push_back(to_paddle(counts_in(attrs).shape_of_part(from_paddle(inputs.at(0)), part)));
  return shapes;
}
inline Shapes rope_qkv_grad_shapes(const Shapes& inputs, const std::vector<Shapes>&,
                                   const Attributes& attrs) {
  const Sizes& q = inputs.at(0);
  return {{q.at(0), q.at(1), counts_in(attrs).total() * q.at(3)}};
}

inline const Names kRopeAttrs{"interleaved: bool", "layout: std::string"};
inline const Names kRopeQkvAttrs{"heads: int", "kv_heads: int", "groups: int", "interleaved: bool",
                                 "layout: std::string"};

}  // namespace pf::custom_op

PD_BUILD_OP(paddle_fusion_rope)
    .Inputs({"X", "Cos", "Sin", Optional("Positions")})
    .Outputs({"Out"})
    .Attrs(Names(kRopeAttrs))
    .SetKernelFn(kernel<pf::Rope>)
    .PF_OUTPUTS_LIKE_INPUTS(0);
PD_BUILD_GRAD_OP(paddle_fusion_rope)
    .Inputs({Grad("Out"), "Cos", "Sin", Optional("Positions")})
    .Outputs({Grad("X")})
    .Attrs(Names(kRopeAttrs))
    .SetKernelFn(kernel<pf::RopeGrad>)
    .PF_OUTPUTS_LIKE_INPUTS(0);
PF_NO_SECOND_GRADIENT(paddle_fusion_rope);

// For inference. Training rotates each alone, since the loss may use only one.
PD_BUILD_OP(paddle_fusion_rope_qk)
    .Inputs({"Q", "K", "Cos", "Sin", Optional("Positions")})
    .Outputs({"QOut", "KOut"})
    .Attrs(Names(kRopeAttrs))
    .SetKernelFn(kernel<pf::RopeQk>)
    .PF_OUTPUTS_LIKE_INPUTS(0, 1);

PD_BUILD_OP(paddle_fusion_rope_qkv)
    .Inputs({"QKV", "Cos", "Sin", Optional("Positions"), Optional("KeyCos"), Optional("KeySin")})
    .Outputs({"Q", "K", "V"})
    .Attrs(Names(kRopeQkvAttrs))
    .SetKernelFn(kernel<pf::RopeQkv>)
    .SetInferShapeFn(rope_qkv_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0, 0, 0>);
PD_BUILD_GRAD_OP(paddle_fusion_rope_qkv)
    .Inputs({Grad("Q"), Grad("K"), Grad("V"), "Cos", "Sin", Optional("Positions"), Optional("KeyCos"),
             Optional("KeySin")})
    .Outputs({Grad("QKV")})
    .Attrs(Names(kRopeQkvAttrs))
    .SetKernelFn(kernel<pf::RopeQkvGrad>)
    .SetInferShapeFn(rope_qkv_grad_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PF_NO_SECOND_GRADIENT(paddle_fusion_rope_qkv);

// For inference. Training normalises and rotates with an op each.
PD_BUILD_OP(paddle_fusion_normed_rope_qkv)
    .Inputs({"QKV", "Cos", "Sin", Optional("Positions"), Optional("KeyCos"), Optional("KeySin"),
             Optional("QNorm"), Optional("KNorm")})
    .Outputs({"Q", "K", "V"})
    .Attrs({"heads: int", "kv_heads: int", "groups: int", "interleaved: bool", "layout: std::string",
            "eps: float", "weight_offset: float"})
    .SetKernelFn(kernel<pf::WithHeadNorms<pf::RopeQkv>>)
    .SetInferShapeFn(rope_qkv_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0, 0, 0>);
