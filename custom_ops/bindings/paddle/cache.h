// The custom ops for a KV cache.
#pragma once

#include "api/cache.h"
#include "bindings/paddle/registry.h"

namespace pf::custom_op {

inline Shapes rope_append_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attrs) {
  return {{inputs.at(0).at(0), inputs.at(0).at(1), paddle::any_cast<int>(attrs.at(1)), inputs.at(4).at(3)}};
}

inline Shapes cached_attention_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  const Sizes& q = inputs.at(0);
  return {{q.at(0), q.at(1), std::min(q.at(2), q.at(3)) < 0 ? -1 : q[2] * q[3]}};
}

inline Shapes append_attention_shapes(const Shapes& inputs, const std::vector<Shapes>& lists,
                                      const Attributes& attrs) {
  return cached_attention_shapes(rope_append_shapes(inputs, lists, attrs), lists, attrs);
}

}  // namespace pf::custom_op

PD_BUILD_OP(paddle_fusion_rope_append)
    .Inputs({"QKV", Optional("Cos"), Optional("Sin"), Optional("Positions"), "Keys", "Values"})
    .Outputs({"Q", "KeysOut", "ValuesOut"})
    .Attrs({"start: int64_t", "heads: int", "groups: int", "interleaved: bool"})
    .SetInplaceMap({{"Keys", "KeysOut"}, {"Values", "ValuesOut"}})
    .SetKernelFn(kernel<pf::RopeAppend>)
    .SetInferShapeFn(rope_append_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);

PD_BUILD_OP(paddle_fusion_normed_rope_append)
    .Inputs({"QKV", Optional("Cos"), Optional("Sin"), Optional("Positions"), "Keys", "Values",
             Optional("QNorm"), Optional("KNorm")})
    .Outputs({"Q", "KeysOut", "ValuesOut"})
    .Attrs({"start: int64_t", "heads: int", "groups: int", "interleaved: bool", "eps: float",
            "weight_offset: float"})
    .SetInplaceMap({{"Keys", "KeysOut"}, {"Values", "ValuesOut"}})
    .SetKernelFn(kernel<pf::WithHeadNorms<pf::RopeAppend>>)
    .SetInferShapeFn(rope_append_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);

PD_BUILD_OP(paddle_fusion_cached_attention)
    .Inputs({"Q", "Keys", "Values", Optional("Mask")})
    .Outputs({"Out"})
    .Attrs({"length: int64_t", "left: int64_t", "right: int64_t", "scale: float", "softcap: float"})
    .SetKernelFn(kernel<pf::CachedAttention>)
    .SetInferShapeFn(cached_attention_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);

PD_BUILD_OP(paddle_fusion_append_attention)
    .Inputs({"QKV", Optional("Cos"), Optional("Sin"), Optional("Positions"), "Keys", "Values",
             Optional("Mask")})
    .Outputs({"Out", "KeysOut", "ValuesOut"})
    .Attrs({"start: int64_t", "heads: int", "groups: int", "interleaved: bool", "left: int64_t",
            "right: int64_t", "scale: float", "softcap: float"})
    .SetInplaceMap({{"Keys", "KeysOut"}, {"Values", "ValuesOut"}})
    .SetKernelFn(kernel<pf::AppendAttention>)
    .SetInferShapeFn(append_attention_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
