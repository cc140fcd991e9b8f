// The custom ops for dense and packed attention.
#pragma once

#include "api/attention.h"
#include "bindings/paddle/registry.h"

namespace pf::custom_op {

inline Shapes attention_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attrs) {
  const Shape q = from_paddle(inputs.at(0));
  require(q.rank() == 4, "q has shape ", q, "; expected rank 4");
  const Layout layout(paddle::any_cast<std::string>(attrs.at(5)));
  const int64_t batch = layout.batch(q), heads = layout.heads(q), queries = layout.tokens(q);
  return {inputs[0], {batch, heads, queries}, {batch, heads, queries, 2}};
}

inline Shapes attention_varlen_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  const Sizes& q = inputs.at(0);
  return {q, {q.at(1), q.at(0), 2}};
}

inline const Names kAttentionAttrs{"left: int64_t",  "right: int64_t", "scale: float",
                                   "softcap: float", "dropout: float", "layout: std::string"};
inline const Names kVarlenAttrs{"causal: bool", "scale: float"};

}  // namespace pf::custom_op

PD_BUILD_OP(paddle_fusion_attention)
    .Inputs({"Q", "K", "V", Optional("Mask"), Optional("Seed")})
    .Outputs({"Out", "Lse", "Stats"})
    .Attrs(Names(kAttentionAttrs))
    .SetKernelFn(kernel<pf::Attention>)
    .SetInferShapeFn(attention_shapes)
    .SetInferDtypeFn(dtypes_with_statistics<2>);
PD_BUILD_GRAD_OP(paddle_fusion_attention)
    .Inputs({"Q", "K", "V", Optional("Mask"), Optional("Seed"), "Out", "Stats", Grad("Out"), Grad("Lse")})
    .Outputs({Grad("Q"), Grad("K"), Grad("V")})
    .Attrs(Names(kAttentionAttrs))
    .SetKernelFn(kernel<pf::AttentionGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_attention);

PD_BUILD_OP(paddle_fusion_attention_varlen)
    .Inputs({"Q", "K", "V", "QueryOffsets", "KeyOffsets"})
    .Outputs({"Out", "Stats"})
    .Attrs(Names(kVarlenAttrs))
    .SetKernelFn(kernel<pf::AttentionVarlen>)
    .SetInferShapeFn(attention_varlen_shapes)
    .SetInferDtypeFn(dtypes_with_statistics<1>);
PD_BUILD_GRAD_OP(paddle_fusion_attention_varlen)
    .Inputs({"Q", "K", "V", "QueryOffsets", "KeyOffsets", "Out", "Stats", Grad("Out")})
    .Outputs({Grad("Q"), Grad("K"), Grad("V")})
    .Attrs(Names(kVarlenAttrs))
    .SetKernelFn(kernel<pf::AttentionVarlenGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_attention_varlen);
