// Writing to and attending over a KV cache, a pair of [B, Hk, capacity, D] buffers, where it lies.
#pragma once

#include "bindings/attention.h"
#include "bindings/rope.h"

namespace pf::bindings {

// Splits qkv, rotates q and k if there are tables, and stores k and v from token `start`. Returns q.
inline Tensors rope_append(const Tensor& qkv, const MaybeTensor& cos, const MaybeTensor& sin,
                           const MaybeTensor& positions, Tensor& keys, Tensor& values, int64_t start,
                           int heads, int groups, bool interleaved) {
  Call call(qkv);
  const Shape cache = shape_of("keys", keys, 4, 4);
  const MergedHeads counts(heads, cache[1], groups);
  const int64_t batch = cache[0], tokens = shape_of("qkv", qkv, 3, 3)[1], head_dim = cache[3];
  require(0 <= start && start <= cache[2] - tokens, "start is ", start, "; expected room for ", tokens,
          " tokens in a cache of ", cache[2]);
  require(present(cos) == present(sin), "there is one table; expected both or neither");
  const Layout layout("bshd"), cache_layout("bhsd");
  const Array merged = call.read("qkv", qkv, {batch, tokens, counts.total() * head_dim});
  const auto tail = [&](const char* name, const Tensor& buffer) {
    return cache_layout.view(call.read(name, buffer, cache, {merged.dtype}) + start * head_dim, cache);
  };
  Rotation rotation(call, layout, batch, tokens, head_dim, positions, interleaved, false);
  const RopeStream tables = present(cos) ? rotation.tables(*cos, *sin) : RopeStream{};
  const Shape q{batch, tokens, heads, head_dim};
  counts.add_streams(
      rotation, layout.view(merged, {batch, tokens, counts.total(), head_dim}), {tables, tables, {}},
      {layout.view(call.make(q, merged.dtype), q), tail("keys", keys), tail("values", values)});
  return launch(call, rotation.args());
}

inline Shapes rope_append_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attrs) {
  return {{inputs.at(0).at(0), inputs.at(0).at(1), paddle::any_cast<int>(attrs.at(1)), inputs.at(4).at(3)}};
}

// q [B, S, H, D] against the cache's first `length` tokens. -> [B, S, H * D]
inline Tensors cached_attention(const Tensor& q, const Tensor& keys, const Tensor& values,
                                const MaybeTensor& mask, int64_t length, int64_t left, int64_t right,
                                float scale, float softcap) {
  Call call(q);
  AttentionArgs a = read_qkv(call, q, keys, values, Layout("bshd"), Layout("bhsd"), scale);
  require(0 <= length && length <= a.keys, "length is ", length, "; expected at most the cache's capacity, ",
          a.keys);
  a.keys = length;
  read_visibility(call, a, mask, left, right, softcap);
  a.out = laid_out_as(a.q, call.make({a.batch, a.queries, a.heads * a.head_dim}, a.q.base.dtype));
  return launch(call, a);
}

inline Shapes cached_attention_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  const Shape& q = inputs.at(0);
  return {{q.at(0), q.at(1), std::min(q.at(2), q.at(3)) < 0 ? -1 : q[2] * q[3]}};
}

// Both steps in one call.
inline Tensors append_attention(const Tensor& qkv, const MaybeTensor& cos, const MaybeTensor& sin,
                                const MaybeTensor& positions, Tensor& keys, Tensor& values,
                                const MaybeTensor& mask, int64_t start, int heads, int groups,
                                bool interleaved, int64_t left, int64_t right, float scale, float softcap) {
  const Tensor q = rope_append(qkv, cos, sin, positions, keys, values, start, heads, groups, interleaved)[0];
  return cached_attention(q, keys, values, mask, start + q.dims()[1], left, right, scale, softcap);
}

inline Shapes append_attention_shapes(const Shapes& inputs, const std::vector<Shapes>& lists,
                                      const Attributes& attrs) {
  return cached_attention_shapes(rope_append_shapes(inputs, lists, attrs), lists, attrs);
}

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_rope_append)
    .Inputs({"QKV", Optional("Cos"), Optional("Sin"), Optional("Positions"), "Keys", "Values"})
    .Outputs({"Q", "KeysOut", "ValuesOut"})
    .Attrs({"start: int64_t", "heads: int", "groups: int", "interleaved: bool"})
    .SetInplaceMap({{"Keys", "KeysOut"}, {"Values", "ValuesOut"}})
    .SetKernelFn(PD_KERNEL(rope_append))
    .SetInferShapeFn(rope_append_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);

PD_BUILD_OP(paddle_fusion_cached_attention)
    .Inputs({"Q", "Keys", "Values", Optional("Mask")})
    .Outputs({"Out"})
    .Attrs({"length: int64_t", "left: int64_t", "right: int64_t", "scale: float", "softcap: float"})
    .SetKernelFn(PD_KERNEL(cached_attention))
    .SetInferShapeFn(cached_attention_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);

PD_BUILD_OP(paddle_fusion_append_attention)
    .Inputs({"QKV", Optional("Cos"), Optional("Sin"), Optional("Positions"), "Keys", "Values",
             Optional("Mask")})
    .Outputs({"Out", "KeysOut", "ValuesOut"})
    .Attrs({"start: int64_t", "heads: int", "groups: int", "interleaved: bool", "left: int64_t",
            "right: int64_t", "scale: float", "softcap: float"})
    .SetInplaceMap({{"Keys", "KeysOut"}, {"Values", "ValuesOut"}})
    .SetKernelFn(PD_KERNEL(append_attention))
    .SetInferShapeFn(append_attention_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
