// Rotary embedding of one tensor, of q and k, and of a merged projection. Each gradient is the same
// job with the rotation transposed.
#pragma once

#include "api/rotation.h"

namespace pf {

struct RopeOptions {
  bool interleaved;
  std::string_view layout;
};

// Rotates q and, if present, k.
inline void run_rope(Context& context, const Tensor& q, const Tensor& k, const RopeTables& tables,
                     const RopeOptions& options, bool transposed) {
  const Layout layout(options.layout);
  const Shape& q_shape = shape_of("q", q, 4, 4);
  Rotation rotation(context, layout, q_shape, tables.positions, options.interleaved, transposed);
  const RopeStream stream = rotation.read_tables(tables.cos, tables.sin);
  const auto add = [&](const char* name, const Tensor& x) {
    const int64_t heads = layout.heads(shape_of(name, x, 4, 4));
    const Shape shape = layout.shape(layout.batch(q_shape), layout.tokens(q_shape), heads, q_shape[3]);
    const Array source = context.read(name, x, shape);
    const Array target = context.output(shape, source.dtype);
    rotation.add(stream, layout.view(source, shape), layout.view(target, shape), heads);
  };
  add("q", q);
  if (k) add("k", k);
  rotation.launch();
}

struct Rope {
  Tensor x;
  RopeTables tables;
  RopeOptions options;

  void run(Context& context) const { run_rope(context, x, {}, tables, options, false); }
};

struct RopeGrad {
  Gradient out_grad;
  RopeTables tables;
  RopeOptions options;

  void run(Context& context) const { run_rope(context, out_grad, {}, tables, options, true); }
};

// For inference. Training rotates each alone, since the loss may use only one.
struct RopeQk {
  Tensor q, k;
  RopeTables tables;
  RopeOptions options;

  void run(Context& context) const {
    require(bool(k), "k is missing");
    run_rope(context, q, k, tables, options, false);
  }
};

// What the rotation of a merged projection shares with its gradient.
struct MergedRope {
  RopeTables tables;
  Tensor key_cos, key_sin;  // optional
  int heads, kv_heads, groups;
  RopeOptions options;

  MergedHeads counts() const { return {heads, kv_heads, groups}; }

  void rotate(Context& context, const Shape& qkv_shape, Array qkv, const Array (&parts)[3], bool transposed,
              const HeadNorms& norms = {}) const {
    require(options.layout != "bhsd", "layout is 'bhsd'; expected 'bshd' or 'sbhd'");
    require(bool(key_cos) == bool(key_sin), "k has one table of its own; expected both or neither");
    const Layout layout(options.layout);
    const MergedHeads merged = counts();
    Heads separate[3];
    for (int part = 0; part < 3; ++part)
      separate[part] = layout.view(parts[part], merged.shape_of_part(qkv_shape, part));
    const Shape all_heads{qkv_shape[0], qkv_shape[1], merged.total(), qkv_shape[2] / merged.total()};

    Rotation rotation(context, layout, all_heads, tables.positions, options.interleaved, transposed);
    RopeStream for_q = rotation.read_tables(tables.cos, tables.sin);
    RopeStream for_k = key_cos ? rotation.read_tables(key_cos, key_sin) : for_q;
    norms.add_to(context, for_q, for_k, all_heads[3]);
    merged.add_streams(rotation, layout.view(qkv, all_heads), {for_q, for_k, {}}, separate);
    rotation.launch();
  }
};

// -> q, k, v
struct RopeQkv {
  Tensor qkv;
  MergedRope rope;

  void run(Context& context, const HeadNorms& norms = {}) const {
    const Array source = context.read("qkv", qkv, qkv.shape);
    Array parts[3];
    for (int part = 0; part < 3; ++part)
      parts[part] = context.output(rope.counts().shape_of_part(qkv.shape, part), source.dtype);
    rope.rotate(context, qkv.shape, source, parts, false, norms);
  }
};

struct RopeQkvGrad {
  Gradient q_grad, k_grad, v_grad;
  MergedRope rope;

  void run(Context& context) const {
    const Gradient& any = q_grad ? q_grad : k_grad ? k_grad : v_grad;
    const Shape& shape = shape_of("out_grad", any, 4, 4);
    const DType dtype = context.read("out_grad", any, shape).dtype;
    const MergedHeads counts = rope.counts();
    const Shape qkv{shape[0], shape[1], Shape{counts.total(), shape[3]}.elements()};
    const Array parts[] = {context.read_or_zeros("q_grad", q_grad, counts.shape_of_part(qkv, 0), dtype),
                           context.read_or_zeros("k_grad", k_grad, counts.shape_of_part(qkv, 1), dtype),
                           context.read_or_zeros("v_grad", v_grad, counts.shape_of_part(qkv, 2), dtype)};
    rope.rotate(context, qkv, context.output(qkv, dtype), parts, true);
  }
};

}  // namespace pf
