// Attention, dense and packed. Beside the output, each saves the statistics from which backward
// recomputes the probabilities.
#pragma once

#include <cmath>

#include "bindings/launch.h"
#include "bindings/registry.h"

namespace pf::bindings {

// A window's side; a negative one is unlimited.
inline int64_t reach(int64_t side) { return side < 0 ? kUnlimited : std::min(side, kUnlimited); }

// Sizes, q, k and v, for tensors viewed as rank 4. Every key is in reach.
inline AttentionArgs read_qkv(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                              const Layout& q_layout, const Layout& k_layout, float scale,
                              bool packed = false) {
  const size_t rank = packed ? 3 : 4;
  const Shape q_given = shape_of("q", q, rank, rank), k_given = shape_of("k", k, rank, rank);
  Shape q_shape = q_given, k_shape = k_given;
  if (packed) q_shape.insert(q_shape.begin(), 1), k_shape.insert(k_shape.begin(), 1);
  AttentionArgs a{};
  a.batch = q_layout.batch(q_shape), a.queries = q_layout.tokens(q_shape), a.heads = q_layout.heads(q_shape),
  a.head_dim = q_shape[3];
  a.keys = k_layout.tokens(k_shape), a.kv_heads = k_layout.heads(k_shape);
  require(k_layout.batch(k_shape) == a.batch && k_shape[3] == a.head_dim, "k has shape ", k_given,
          ", which does not go with q's, ", q_given);
  require(a.kv_heads ? a.heads % a.kv_heads == 0 : a.heads == 0, "k has ", a.kv_heads,
          " heads; expected a divisor of ", a.heads);
  require(0 < a.head_dim && a.head_dim <= kMaxHeadDim, "the head size is ", a.head_dim,
          "; expected 1 to ", kMaxHeadDim);
  a.q = q_layout.view(call.read("q", q, q_given), q_shape);
  a.k = k_layout.view(call.read("k", k, k_given, {a.q.base.dtype}), k_shape);
  a.v = k_layout.view(call.read("v", v, k_given, {a.q.base.dtype}), k_shape);
  a.left = a.right = kUnlimited, a.scale = scale;
  return a;
}

inline void read_visibility(const Call& call, AttentionArgs& a, const MaybeTensor& mask, int64_t left,
                            int64_t right, float softcap) {
  int64_t strides[4] = {};
  const Array base = read_mask(call, mask, {a.batch, a.heads, a.queries, a.keys}, strides);
  a.mask = {{base, strides[0], strides[2], strides[1]}, strides[3]};
  a.left = reach(left), a.right = reach(right), a.softcap = softcap;
}

inline Heads laid_out_as(Heads heads, Array data) {
  heads.base = data;
  return heads;
}

inline AttentionArgs read_dense(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                                const MaybeTensor& mask, const MaybeTensor& seed, int64_t left, int64_t right,
                                float scale, float softcap, float dropout, const Layout& layout) {
  AttentionArgs a = read_qkv(call, q, k, v, layout, layout, scale);
  read_visibility(call, a, mask, left, right, softcap);
  require(0 <= dropout && dropout <= 1 && (dropout == 0 || present(seed)), "dropout is ", dropout,
          "; expected a probability, and a seed");
  a.dropout = std::min(dropout, std::nextafter(1.f, 0.f));
  if (present(seed) && call.on_host()) a.seed = call.read("seed", seed, {1}, kIndices).index_at(0);
  return a;
}

inline Array read_offsets(const Call& call, const char* name, const Tensor& tensor, int64_t sequences,
                          int64_t tokens) {
  const Array offsets = call.read(name, tensor, {sequences + 1}, kIndices);
  for (int64_t i = 0, previous = 0; call.on_host() && i <= sequences; previous = offsets.index_at(i++)) {
    const int64_t offset = offsets.index_at(i);
    require(previous <= offset && offset <= (i ? tokens : 0), name, " holds ", offset,
            "; expected offsets that start at 0, never fall and stay within ", tokens, " tokens");
  }
  return offsets;
}

inline AttentionArgs read_packed(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v,
                                 const Tensor& query_offsets, const Tensor& key_offsets, bool causal,
                                 float scale) {
  const Layout layout("bshd");
  AttentionArgs a = read_qkv(call, q, k, v, layout, layout, scale, true);
  a.batch = std::max<int64_t>(0, shape_of("cu_seqlens_q", query_offsets, 1, 1)[0] - 1);
  a.query_offsets = read_offsets(call, "cu_seqlens_q", query_offsets, a.batch, a.queries);
  a.key_offsets = read_offsets(call, "cu_seqlens_k", key_offsets, a.batch, a.keys);
  if (causal) a.right = 0;
  return a;
}

inline Tensors attention(const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& mask,
                         const MaybeTensor& seed, int64_t left, int64_t right, float scale, float softcap,
                         float dropout, const std::string& layout) {
  Call call(q);
  AttentionArgs a =
      read_dense(call, q, k, v, mask, seed, left, right, scale, softcap, dropout, Layout(layout));
  a.out = laid_out_as(a.q, call.make(q.shape(), a.q.base.dtype));
  a.lse = call.make_floats({a.batch, a.heads, a.queries});
  a.stats = call.make_floats({a.batch, a.heads, a.queries, 2});
  return launch(call, a);
}

inline Tensors attention_varlen(const Tensor& q, const Tensor& k, const Tensor& v,
                                const Tensor& query_offsets, const Tensor& key_offsets, bool causal,
                                float scale) {
  Call call(q);
  AttentionArgs a = read_packed(call, q, k, v, query_offsets, key_offsets, causal, scale);
  a.out = laid_out_as(a.q, call.make(q.shape(), a.q.base.dtype));
  a.stats = call.make_floats({a.heads, a.queries, 2});
  return launch(call, a);
}

inline Tensors differentiate(Call& call, AttentionGradArgs grad, const Shape& k_shape, const Tensor& out,
                             const Tensor& out_grad, const Tensor& stats, const Shape& stats_shape) {
  AttentionArgs& a = grad.forward;
  const Shape q_shape = call.first().shape();
  const DType dtype = a.q.base.dtype;
  a.out = laid_out_as(a.q, call.read("out", out, q_shape, {dtype}));
  a.stats = call.read_floats("stats", stats, stats_shape);
  grad.out_grad = laid_out_as(a.q, call.read_incoming("out_grad", out_grad, q_shape, dtype));
  grad.q_grad = laid_out_as(a.q, call.make(q_shape, dtype));
  grad.k_grad = laid_out_as(a.k, call.make(k_shape, dtype));
  grad.v_grad = laid_out_as(a.k, call.make(k_shape, dtype));
  return launch(call, grad);
}

inline Tensors attention_grad(const Tensor& q, const Tensor& k, const Tensor& v, const MaybeTensor& mask,
                              const MaybeTensor& seed, const Tensor& out, const Tensor& stats,
                              const Tensor& out_grad, const Tensor& lse_grad, int64_t left, int64_t right,
                              float scale, float softcap, float dropout, const std::string& layout) {
  Call call(q);
  AttentionGradArgs grad{
      read_dense(call, q, k, v, mask, seed, left, right, scale, softcap, dropout, Layout(layout))};
  const AttentionArgs& a = grad.forward;
  if (lse_grad.defined())
    grad.lse_grad = call.read_floats("lse_grad", lse_grad, {a.batch, a.heads, a.queries});
  return differentiate(call, grad, k.shape(), out, out_grad, stats, {a.batch, a.heads, a.queries, 2});
}

inline Tensors attention_varlen_grad(const Tensor& q, const Tensor& k, const Tensor& v,
                                     const Tensor& query_offsets, const Tensor& key_offsets,
                                     const Tensor& out, const Tensor& stats, const Tensor& out_grad,
                                     bool causal, float scale) {
  Call call(q);
  const AttentionArgs a = read_packed(call, q, k, v, query_offsets, key_offsets, causal, scale);
  return differentiate(call, {a}, k.shape(), out, out_grad, stats, {a.heads, a.queries, 2});
}

inline Shapes attention_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attrs) {
  const Shape& q = inputs.at(0);
  require(q.size() == 4, "q has shape ", q, "; expected rank 4");
  const Layout layout(paddle::any_cast<std::string>(attrs.at(5)));
  const int64_t batch = layout.batch(q), heads = layout.heads(q), queries = layout.tokens(q);
  return {q, {batch, heads, queries}, {batch, heads, queries, 2}};
}

inline Shapes attention_varlen_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  const Shape& q = inputs.at(0);
  return {q, {q.at(1), q.at(0), 2}};
}

inline const Names kAttentionAttrs{"left: int64_t",  "right: int64_t", "scale: float",
                                   "softcap: float", "dropout: float", "layout: std::string"};
inline const Names kVarlenAttrs{"causal: bool", "scale: float"};

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_attention)
    .Inputs({"Q", "K", "V", Optional("Mask"), Optional("Seed")})
    .Outputs({"Out", "Lse", "Stats"})
    .Attrs(Names(kAttentionAttrs))
    .SetKernelFn(PD_KERNEL(attention))
    .SetInferShapeFn(attention_shapes)
    .SetInferDtypeFn(dtypes_with_statistics<2>);
PD_BUILD_GRAD_OP(paddle_fusion_attention)
    .Inputs({"Q", "K", "V", Optional("Mask"), Optional("Seed"), "Out", "Stats", Grad("Out"), Grad("Lse")})
    .Outputs({Grad("Q"), Grad("K"), Grad("V")})
    .Attrs(Names(kAttentionAttrs))
    .SetKernelFn(PD_KERNEL(attention_grad));
PF_NO_SECOND_GRADIENT(paddle_fusion_attention);

PD_BUILD_OP(paddle_fusion_attention_varlen)
    .Inputs({"Q", "K", "V", "QueryOffsets", "KeyOffsets"})
    .Outputs({"Out", "Stats"})
    .Attrs(Names(kVarlenAttrs))
    .SetKernelFn(PD_KERNEL(attention_varlen))
    .SetInferShapeFn(attention_varlen_shapes)
    .SetInferDtypeFn(dtypes_with_statistics<1>);
PD_BUILD_GRAD_OP(paddle_fusion_attention_varlen)
    .Inputs({"Q", "K", "V", "QueryOffsets", "KeyOffsets", "Out", "Stats", Grad("Out")})
    .Outputs({Grad("Q"), Grad("K"), Grad("V")})
    .Attrs(Names(kVarlenAttrs))
    .SetKernelFn(PD_KERNEL(attention_varlen_grad));
PF_NO_SECOND_GRADIENT(paddle_fusion_attention_varlen);
