// Attention, dense and packed.
#pragma once

#include <cmath>

#include "api/layout.h"
#include "api/sequences.h"

namespace pf {

// [batch, head, query, key], bool or additive. A broadcast axis has stride 0.
struct Mask {
  Heads rows;
  int64_t key_stride = 0;  // 0 or 1
};

constexpr int64_t kUnlimited = int64_t{1} << 40;  // a window's reach, past any length and safe to add
constexpr int64_t kMaxHeadDim = 256;

// Row b's keys are the first lengths[b] of the pages table[b, :]. In k and v, a page takes the place of a
// batch.
struct Paging {
  Array table, lengths;
  int64_t table_stride, page_size, pages;
};

struct AttentionArgs {
  Heads q, k, v, out;  // one dtype, though pages may have their own
  Mask mask;
  Paging paging;  // optional, and forward only; it takes the place of `keys` and `key_offsets`
  // Packed input: `batch` + 1 token offsets each, batch strides 0, and `queries` counts all tokens.
  Array query_offsets, key_offsets;
  float* lse;    // [batch or 1, heads, queries], optional
  float* stats;  // as lse, with (largest score, 1 / sum of exponentials) for backward; optional
  int64_t batch, queries, keys, heads, kv_heads, head_dim;
  int64_t left, right;            // query i sees keys i + keys - queries - left to i + keys - queries + right
  float scale, softcap, dropout;  // softcap 0: none
  uint32_t seed;
  Compute compute;  // forward only
};

struct AttentionGradArgs {
  AttentionArgs forward;
  Heads out_grad, q_grad, k_grad, v_grad;
  const float* lse_grad;  // optional
};

struct ScoreOptions {
  int64_t left, right;  // the window; a negative side is unlimited
  float scale, softcap;
  Compute compute;
};

// Sizes and strides for rank-4 tensors, with every key visible. The arrays are left to the caller.
inline AttentionArgs describe_attention(const Shape& q, const Layout& q_layout, const Shape& k,
                                        const Layout& k_layout) {
  AttentionArgs a{};
  a.batch = q_layout.batch(q);
  a.queries = q_layout.tokens(q);
  a.heads = q_layout.heads(q);
  a.head_dim = q[3];
  a.keys = k_layout.tokens(k);
  a.kv_heads = k_layout.heads(k);
  require(k_layout.batch(k) == a.batch && k[3] == a.head_dim, "k has shape ", k,
          ", which does not go with q's, ", q);
  require(a.kv_heads ? a.heads % a.kv_heads == 0 : a.heads == 0, "k has ", a.kv_heads,
          " heads; expected a divisor of ", a.heads);
  require(0 < a.head_dim && a.head_dim <= kMaxHeadDim, "the head size is ", a.head_dim, "; expected 1 to ",
          kMaxHeadDim);
  a.q = a.out = q_layout.view({}, q);
  a.k = a.v = k_layout.view({}, k);
  a.left = a.right = kUnlimited;
  return a;
}

inline void read_qkv(Context& context, AttentionArgs& a, const Tensor& q, const Tensor& k, const Tensor& v) {
  a.q.base = context.read("q", q, q.shape);
  a.k.base = context.read("k", k, k.shape, {a.q.base.dtype});
  a.v.base = context.read("v", v, k.shape, {a.q.base.dtype});
}

inline void read_score_options(Context& context, AttentionArgs& a, const Tensor& mask,
                               const ScoreOptions& options) {
  int64_t strides[4] = {};
  const Array base = read_mask(context, mask, {a.batch, a.heads, a.queries, a.keys}, strides);
  a.mask = {{base, strides[0], strides[2], strides[1]}, strides[3]};
  a.left = options.left < 0 ? kUnlimited : std::min(options.left, kUnlimited);
  a.right = options.right < 0 ? kUnlimited : std::min(options.right, kUnlimited);
  a.scale = options.scale;
  a.softcap = options.softcap;
  a.compute = options.compute;
}

// -> the gradients of q, k and v. `grad.forward` has all but `out`'s data, and `k_grad` has only strides.
inline void run_attention_backward(Context& context, AttentionGradArgs grad, Heads k_grad,
                                   const Shape& q_shape, const Shape& k_shape, const Tensor& out,
                                   const Gradient& out_grad) {
  AttentionArgs& a = grad.forward;
  const DType dtype = a.q.base.dtype;
  grad.out_grad = grad.q_grad = a.out;
  grad.k_grad = grad.v_grad = k_grad;
  a.out.base = context.read("out", out, q_shape, {dtype});
  grad.out_grad.base = context.read_or_zeros("out_grad", out_grad, q_shape, dtype);
  grad.q_grad.base = context.output(q_shape, dtype);
  grad.k_grad.base = context.output(k_shape, dtype);
  grad.v_grad.base = context.output(k_shape, dtype);
  context.launch(&grad);
}

// -> out, lse, and the statistics from which backward recomputes the probabilities
struct Attention {
  Tensor q, k, v, mask, seed;
  ScoreOptions scores;
  float dropout;
  std::string_view layout;

  AttentionArgs read_inputs(Context& context) const {
    const Layout axes(layout);
    AttentionArgs a = describe_attention(shape_of("q", q, 4, 4), axes, shape_of("k", k, 4, 4), axes);
    a.q = axes.read(context, "q", q, q.shape, kFloats);
    a.k = axes.read(context, "k", k, k.shape, {a.q.base.dtype});
    a.v = axes.read(context, "v", v, k.shape, {a.q.base.dtype});
    read_score_options(context, a, mask, scores);
    require(0 <= dropout && dropout <= 1 && (dropout == 0 || seed), "dropout is ", dropout,
            "; expected a probability, and a seed");
    a.dropout = std::min(dropout, std::nextafter(1.f, 0.f));
    if (seed && context.on_host()) a.seed = context.read("seed", seed, {1}, kIndices).index_at(0);
    return a;
  }

  void run(Context& context) const {
    AttentionArgs a = read_inputs(context);
    a.out.base = context.output(q.shape, a.q.base.dtype);
    a.lse = context.output_statistics({a.batch, a.heads, a.queries});
    a.stats = context.output_statistics({a.batch, a.heads, a.queries, 2});
    context.launch(&a);
  }
};

struct AttentionGrad {
  Attention forward;
  Tensor out, stats;
  Gradient out_grad, lse_grad;

  void run(Context& context) const {
    AttentionGradArgs grad{forward.read_inputs(context)};
    AttentionArgs& a = grad.forward;
    a.stats = context.read_floats("stats", stats, {a.batch, a.heads, a.queries, 2});
    if (lse_grad) grad.lse_grad = context.read_floats("lse_grad", lse_grad, {a.batch, a.heads, a.queries});
    const Heads k_grad = Layout(forward.layout).view({}, forward.k.shape);
    run_attention_backward(context, grad, k_grad, forward.q.shape, forward.k.shape, out, out_grad);
  }
};

// Sequences packed as [tokens, H, D]. -> out, statistics
struct AttentionVarlen {
  Tensor q, k, v, query_offsets, key_offsets;
  bool causal;
  float scale;
  Compute compute;

  AttentionArgs read_inputs(Context& context) const {
    const Shape &q_shape = shape_of("q", q, 3, 3), &k_shape = shape_of("k", k, 3, 3);
    const Layout axes("bshd");
    AttentionArgs a = describe_attention({1, q_shape[0], q_shape[1], q_shape[2]}, axes,
                                         {1, k_shape[0], k_shape[1], k_shape[2]}, axes);
    read_qkv(context, a, q, k, v);
    a.batch = std::max<int64_t>(0, shape_of("cu_seqlens_q", query_offsets, 1, 1)[0] - 1);
    a.query_offsets = read_offsets(context, "cu_seqlens_q", query_offsets, a.batch, a.queries);
    a.key_offsets = read_offsets(context, "cu_seqlens_k", key_offsets, a.batch, a.keys);
    a.scale = scale;
    a.compute = compute;
    if (causal) a.right = 0;
    return a;
  }

  void run(Context& context) const {
    AttentionArgs a = read_inputs(context);
    a.out.base = context.output(q.shape, a.q.base.dtype);
    a.stats = context.output_statistics({a.heads, a.queries, 2});
    context.launch(&a);
  }
};

struct AttentionVarlenGrad {
  AttentionVarlen forward;
  Tensor out, stats;
  Gradient out_grad;

  void run(Context& context) const {
    AttentionGradArgs grad{forward.read_inputs(context)};
    AttentionArgs& a = grad.forward;
    a.stats = context.read_floats("stats", stats, {a.heads, a.queries, 2});
    run_attention_backward(context, grad, a.k, forward.q.shape, forward.k.shape, out, out_grad);
  }
};

}  // namespace pf
