// Writing to and attending over a KV cache, a pair of [B, Hk, capacity, D] buffers, where it lies.
#pragma once

#include "api/attention.h"
#include "api/rotation.h"

namespace pf {

// Splits qkv, rotates q and k if there are tables, and stores k and v from token `start`. -> q
struct RopeAppend {
  Tensor qkv;
  RopeTables tables;  // optional
  InPlace keys, values;
  int64_t start;
  int heads, groups;
  bool interleaved;

  Tensor run(Context& context, const HeadNorms& norms = {},
             Context::Role role = Context::Role::kOutput) const {
    const Shape& cache = shape_of("keys", keys, 4, 4);
    const MergedHeads counts(heads, cache[1], groups);
    const int64_t batch = cache[0], tokens = shape_of("qkv", qkv, 3, 3)[1], head_dim = cache[3];
    require(0 <= start && start <= cache[2] - tokens, "start is ", start, "; expected room for ", tokens,
            " tokens in a cache of ", cache[2]);
    require(bool(tables.cos) == bool(tables.sin), "there is one table; expected both or neither");
    const Layout layout("bshd"), cache_layout("bhsd");
    const Shape all_heads{batch, tokens, counts.total(), head_dim};
    const Array source =
        context.read("qkv", qkv, {batch, tokens, Shape{counts.total(), head_dim}.elements()});
    Heads new_keys = cache_layout.view(context.modify("keys", keys, cache, {source.dtype}), cache);
    Heads new_values = cache_layout.view(context.modify("values", values, cache, {source.dtype}), cache);
    new_keys.base = new_keys.row(0, start, 0);
    new_values.base = new_values.row(0, start, 0);

    Rotation rotation(context, layout, all_heads, tables.positions, interleaved, false);
    RopeStream for_q = tables.cos ? rotation.read_tables(tables.cos, tables.sin) : RopeStream{},
               for_k = for_q;
    norms.add_to(context, for_q, for_k, head_dim);
    const Tensor q = context.empty({batch, tokens, heads, head_dim}, source.dtype, role);
    counts.add_streams(rotation, layout.view(source, all_heads), {for_q, for_k, {}},
                       {layout.view(q.array, q.shape), new_keys, new_values});
    rotation.launch();
    return q;
  }
};

// q [B, S, H, D] against the first `length` tokens of a cache. The arrays of q, k and v are left to the
// caller.
inline AttentionArgs describe_cached(Context& context, const Shape& q, const Shape& cache, int64_t length,
                                     const Tensor& mask, const ScoreOptions& scores) {
  AttentionArgs a = describe_attention(q, Layout("bshd"), cache, Layout("bhsd"));
  require(0 <= length && length <= a.keys, "length is ", length, "; expected at most the cache's capacity, ",
          a.keys);
  a.keys = length;
  read_score_options(context, a, mask, scores);
  return a;
}

// -> [B, S, H * D]
struct CachedAttention {
  Tensor q, keys, values, mask;
  int64_t length;
  ScoreOptions scores;

  void run(Context& context) const {
    AttentionArgs a =
        describe_cached(context, shape_of("q", q, 4, 4), shape_of("keys", keys, 4, 4), length, mask, scores);
    read_qkv(context, a, q, keys, values);
    a.out.base = context.output({a.batch, a.queries, a.heads * a.head_dim}, a.q.base.dtype);
    context.launch(&a);
  }
};

// Both steps in one call. -> [B, S, H * D]
struct AppendAttention {
  RopeAppend append;
  Tensor mask;
  ScoreOptions scores;

  void run(Context& context, const HeadNorms& norms = {}) const {
    const Shape &qkv = shape_of("qkv", append.qkv, 3, 3), &cache = shape_of("keys", append.keys, 4, 4);
    require(0 <= append.start && append.start <= cache[2] && append.heads > 0, "start is ", append.start,
            " and heads ", append.heads, "; expected a place in a cache of ", cache[2], ", and some heads");
    // The mask is read before the cache is written, since it may be a view of it.
    AttentionArgs a = describe_cached(context, {cache[0], qkv[1], append.heads, cache[3]}, cache,
                                      append.start + qkv[1], mask, scores);
    a.q.base = append.run(context, norms, Context::Role::kTemporary).array;
    a.k.base = append.keys.array;
    a.v.base = append.values.array;
    a.out.base = context.output({a.batch, a.queries, a.heads * a.head_dim}, a.q.base.dtype);
    context.launch(&a);
  }
};

}  // namespace pf
