// Rotary embedding of one tensor, of q and k, and of a merged projection. Each gradient is the same
// op with the rotation transposed.
#pragma once

#include "bindings/launch.h"
#include "bindings/registry.h"
#include "bindings/rotation.h"

namespace pf::bindings {

inline Tensors rotate(const Tensors& inputs, const Tensor& cos, const Tensor& sin,
                      const MaybeTensor& positions, bool interleaved, const Layout& layout, bool transposed) {
  Call call(inputs[0]);
  const Shape first = shape_of("q", inputs[0], 4, 4);
  const int64_t batch = layout.batch(first), tokens = layout.tokens(first);
  Rotation rotation(call, layout, batch, tokens, first[3], positions, interleaved, transposed);
  const RopeStream tables = rotation.tables(cos, sin);
  for (const Tensor& x : inputs) {
    const char* name = &x == &inputs[0] ? "q" : "k";
    const Shape shape = layout.shape(batch, tokens, layout.heads(shape_of(name, x, 4, 4)), first[3]);
    const Array source = call.read(name, x, shape);
    rotation.add(tables, layout.view(source, shape), layout.view(call.make(shape, source.dtype), shape),
                 layout.heads(shape));
  }
  return launch(call, rotation.args());
}

template <bool kTransposed>
Tensors rope(const Tensor& x, const Tensor& cos, const Tensor& sin, const MaybeTensor& positions,
             bool interleaved, const std::string& layout) {
  return rotate({x}, cos, sin, positions, interleaved, Layout(layout), kTransposed);
}

inline Tensors rope_qk(const Tensor& q, const Tensor& k, const Tensor& cos, const Tensor& sin,
                       const MaybeTensor& positions, bool interleaved, const std::string& layout) {
  return rotate({q, k}, cos, sin, positions, interleaved, Layout(layout), false);
}

// `merged` and `separate` share the sizes of their two token axes with `whole`: [A, B, all heads, D].
inline Tensors rotate_merged(Call& call, const MergedHeads& counts, const Shape& whole, Array merged,
                             const Array (&separate)[3], const Tensor& cos, const Tensor& sin,
                             const MaybeTensor& positions, const MaybeTensor& key_cos,
                             const MaybeTensor& key_sin, bool interleaved, const std::string& layout_name,
                             bool transposed) {
  require(layout_name != "bhsd", "layout is 'bhsd'; expected 'bshd' or 'sbhd'");
  require(present(key_cos) == present(key_sin), "k has one table of its own; expected both or neither");
  const Layout layout(layout_name);
  Rotation rotation(call, layout, layout.batch(whole), layout.tokens(whole), whole[3], positions, interleaved,
                    transposed);
  const RopeStream tables = rotation.tables(cos, sin);
  const auto view = [&](Array x, int64_t heads) {
    return layout.view(x, {whole[0], whole[1], heads, whole[3]});
  };
  counts.add_streams(rotation, layout.view(merged, whole),
                     {tables, present(key_cos) ? rotation.tables(*key_cos, *key_sin) : tables, {}},
                     {view(separate[0], counts.heads), view(separate[1], counts.kv_heads),
                      view(separate[2], counts.kv_heads)});
  return launch(call, rotation.args());
}

inline Shapes split_shapes(const Shape& qkv, const MergedHeads& counts) {
  require(qkv.size() == 3 && qkv[2] > 0 && qkv[2] % counts.total() == 0, "qkv has shape ", qkv,
          "; expected rank 3 and a last axis of ", counts.total(), " equal heads");
  const Shape kv{qkv[0], qkv[1], counts.kv_heads, qkv[2] / counts.total()};
  return {{kv[0], kv[1], counts.heads, kv[3]}, kv, kv};
}

inline Tensors rope_qkv(const Tensor& qkv, const Tensor& cos, const Tensor& sin, const MaybeTensor& positions,
                        const MaybeTensor& key_cos, const MaybeTensor& key_sin, int heads, int kv_heads,
                        int groups, bool interleaved, const std::string& layout) {
  Call call(qkv);
  const MergedHeads counts(heads, kv_heads, groups);
  const Shapes shapes = split_shapes(qkv.shape(), counts);
  const Array merged = call.read("qkv", qkv, qkv.shape());
  const Array separate[] = {call.make(shapes[0], merged.dtype), call.make(shapes[1], merged.dtype),
                            call.make(shapes[2], merged.dtype)};
  const Shape whole{shapes[0][0], shapes[0][1], counts.total(), shapes[0][3]};
  return rotate_merged(call, counts, whole, merged, separate, cos, sin, positions, key_cos, key_sin,
                       interleaved, layout, false);
}

inline Tensors rope_qkv_grad(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& cos,
                             const Tensor& sin, const MaybeTensor& positions, const MaybeTensor& key_cos,
                             const MaybeTensor& key_sin, int heads, int kv_heads, int groups,
                             bool interleaved, const std::string& layout) {
  Call call(q.defined() ? q : k.defined() ? k : v);
  const MergedHeads counts(heads, kv_heads, groups);
  Shape whole = shape_of("out_grad", call.first(), 4, 4);
  const DType dtype = call.read("out_grad", call.first(), whole).dtype;
  whole[2] = counts.total();
  const Shape qkv{whole[0], whole[1], whole[2] * whole[3]};
  const Shapes shapes = split_shapes(qkv, counts);
  const Array separate[] = {call.read_incoming("q_grad", q, shapes[0], dtype),
                            call.read_incoming("k_grad", k, shapes[1], dtype),
                            call.read_incoming("v_grad", v, shapes[2], dtype)};
  return rotate_merged(call, counts, whole, call.make(qkv, dtype), separate, cos, sin, positions, key_cos,
                       key_sin, interleaved, layout, true);
}

inline MergedHeads counts_in(const Attributes& attrs) {
  return {paddle::any_cast<int>(attrs.at(0)), paddle::any_cast<int>(attrs.at(1)),
          paddle::any_cast<int>(attrs.at(2))};
}
inline Shapes rope_qkv_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attrs) {
  return split_shapes(inputs.at(0), counts_in(attrs));
}
inline Shapes rope_qkv_grad_shapes(const Shapes& inputs, const std::vector<Shapes>&,
                                   const Attributes& attrs) {
  const Shape& q = inputs.at(0);
  return {{q.at(0), q.at(1), counts_in(attrs).total() * q.at(3)}};
}

inline const Names kRopeAttrs{"interleaved: bool", "layout: std::string"};
inline const Names kRopeQkvAttrs{"heads: int", "kv_heads: int", "groups: int", "interleaved: bool",
                                 "layout: std::string"};

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_rope)
    .Inputs({"X", "Cos", "Sin", Optional("Positions")})
    .Outputs({"Out"})
    .Attrs(Names(kRopeAttrs))
    .SetKernelFn(PD_KERNEL(rope<false>))
    .PF_OUTPUTS_LIKE_INPUTS(0);
PD_BUILD_GRAD_OP(paddle_fusion_rope)
    .Inputs({Grad("Out"), "Cos", "Sin", Optional("Positions")})
    .Outputs({Grad("X")})
    .Attrs(Names(kRopeAttrs))
    .SetKernelFn(PD_KERNEL(rope<true>))
    .PF_OUTPUTS_LIKE_INPUTS(0);
PF_NO_SECOND_GRADIENT(paddle_fusion_rope);

// For inference. Training rotates each alone, since the loss may use only one.
PD_BUILD_OP(paddle_fusion_rope_qk)
    .Inputs({"Q", "K", "Cos", "Sin", Optional("Positions")})
    .Outputs({"QOut", "KOut"})
    .Attrs(Names(kRopeAttrs))
    .SetKernelFn(PD_KERNEL(rope_qk))
    .PF_OUTPUTS_LIKE_INPUTS(0, 1);

PD_BUILD_OP(paddle_fusion_rope_qkv)
    .Inputs({"QKV", "Cos", "Sin", Optional("Positions"), Optional("KeyCos"), Optional("KeySin")})
    .Outputs({"Q", "K", "V"})
    .Attrs(Names(kRopeQkvAttrs))
    .SetKernelFn(PD_KERNEL(rope_qkv))
    .SetInferShapeFn(rope_qkv_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0, 0, 0>);
PD_BUILD_GRAD_OP(paddle_fusion_rope_qkv)
    .Inputs({Grad("Q"), Grad("K"), Grad("V"), "Cos", "Sin", Optional("Positions"), Optional("KeyCos"),
             Optional("KeySin")})
    .Outputs({Grad("QKV")})
    .Attrs(Names(kRopeQkvAttrs))
    .SetKernelFn(PD_KERNEL(rope_qkv_grad))
    .SetInferShapeFn(rope_qkv_grad_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PF_NO_SECOND_GRADIENT(paddle_fusion_rope_qkv);
