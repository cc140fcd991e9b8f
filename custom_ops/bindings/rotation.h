// Assembling one rotary job from tables, positions and up to three streams of heads.
#pragma once

#include "bindings/tensors.h"

namespace pf::bindings {

class Rotation {
 public:
  Rotation(const Call& call, const Layout& layout, int64_t batch, int64_t tokens, int64_t head_dim,
           const MaybeTensor& positions, bool interleaved, bool transposed)
      : call_(call), layout_(layout) {
    args_.batch = batch, args_.tokens = tokens, args_.head_dim = head_dim;
    args_.interleaved = interleaved, args_.transposed = transposed;
    if (!present(positions)) return;
    const Shape shape = shape_of("position_ids", *positions, 1, 2);
    const int64_t rows = shape.size() == 2 && shape[0] != 1 ? batch : 1;
    args_.positions = call.read("position_ids", positions,
                                shape.size() == 2 ? Shape{rows, tokens} : Shape{tokens}, kIndices);
    args_.positions_batch_stride = rows == 1 ? 0 : tokens;
    position_count_ = rows * tokens;
  }

  // A stream that these tables rotate: [N, R], [B, N, R], or rank 4 in the layout's order.
  RopeStream tables(const Tensor& cos, const Tensor& sin) const {
    const Shape shape = shape_of("cos", cos, 2, 4);
    RopeStream s{};
    s.cos = call_.read("cos", cos, shape), s.sin = call_.read("sin", sin, shape), s.width = shape.back();
    int64_t batch = shape.size() == 3 ? shape[0] : 1;
    s.table_rows = shape[shape.size() - 2], s.table_row_stride = s.width,
    s.table_batch_stride = s.table_rows * s.width;
    if (shape.size() == 4) {
      require(layout_.heads(shape) == 1, "cos has shape ", shape, "; expected a head axis of 1");
      const Heads view = layout_.view({}, shape);
      batch = layout_.batch(shape), s.table_rows = layout_.tokens(shape);
      s.table_row_stride = view.token_stride, s.table_batch_stride = view.batch_stride;
    }
    require(batch == 1 || batch == args_.batch, "cos has shape ", shape, "; expected a batch axis of 1 or ",
            args_.batch);
    require(s.width % 2 == 0 && s.width <= args_.head_dim, "cos has shape ", shape,
            "; expected an even last axis of at most ", args_.head_dim);
    if (batch == 1) s.table_batch_stride = 0;
    require(args_.positions || args_.batch == 0 || s.table_rows >= args_.tokens, "cos has shape ", shape,
            "; expected at least ", args_.tokens, " rows");
    check_indices(call_, "position_ids", args_.positions, position_count_, s.table_rows);
    return s;
  }

  // Rotates `heads` heads by `tables`, or copies them if that is RopeStream{}.
  void add(RopeStream tables, Heads source, Heads target, int64_t heads) {
    tables.source = source, tables.target = target, tables.groups = 1, tables.heads = heads;
    args_.streams[args_.stream_count++] = tables;
  }

  // As `add`, between a merged projection and separate heads. The transposed rotation runs back.
  void add_merged(const RopeStream& tables, Heads merged, int64_t merged_group_stride, Heads separate,
                  int64_t heads, int64_t groups) {
    const bool back = args_.transposed;
    add(tables, back ? separate : merged, back ? merged : separate, heads / groups);
    RopeStream& s = args_.streams[args_.stream_count - 1];
    s.groups = groups, s.source_group_stride = merged_group_stride,
    s.target_group_stride = s.heads * separate.head_stride;
    if (back) std::swap(s.source_group_stride, s.target_group_stride);
  }

  const RopeArgs& args() const { return args_; }

 private:
  const Call& call_;
  const Layout layout_;
  RopeArgs args_{};
  int64_t position_count_ = 0;
};

// A merged projection's last axis: `groups` runs, each its share of the query, key and value heads.
struct MergedHeads {
  int64_t heads, kv_heads, groups;

  MergedHeads(int64_t heads, int64_t kv_heads, int64_t groups)
      : heads(heads), kv_heads(kv_heads), groups(groups) {
    require(0 < std::min({heads, kv_heads, groups}) && std::max(heads, kv_heads) < 1 << 30 &&
                heads % groups == 0 && kv_heads % groups == 0,
            heads, " query heads and ", kv_heads, " key heads do not make ", groups, " groups");
  }
  int64_t total() const { return heads + 2 * kv_heads; }

  // Adds q, k and v, each with its tables and its separate heads. `qkv` is viewed as total() heads.
  void add_streams(Rotation& rotation, const Heads& qkv, const RopeStream (&tables)[3],
                   const Heads (&separate)[3]) const {
    Heads part = qkv;
    for (int i = 0; i < 3; ++i) {
      const int64_t count = i == 0 ? heads : kv_heads;
      rotation.add_merged(tables[i], part, total() / groups * qkv.head_stride, separate[i], count, groups);
      part.base = part.base + count / groups * qkv.head_stride;
    }
  }
};

}  // namespace pf::bindings
