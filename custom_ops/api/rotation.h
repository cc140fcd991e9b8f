// One rotary job: tables, positions and up to three streams of heads.
#pragma once

#include "api/layout.h"

namespace pf {

// x / sqrt(mean(x^2) + eps) * (weight + weight_offset), over each head
struct HeadNorm {
  Array weight;
  float eps, weight_offset;
};

// One tensor's heads, rotated from source to target. Heads come in `groups` runs of `heads`, as a
// merged projection interleaves them.
struct RopeStream {
  Heads source, target;
  int64_t groups, heads, source_group_stride, target_group_stride;
  Array cos, sin;  // [batch or 1, table_rows, width]
  int64_t table_batch_stride, table_row_stride, table_rows;
  int64_t width;  // channels rotated; the rest, or all if this is 0, are copied
  HeadNorm norm;  // applied first, if it has a weight
};

struct RopeArgs {
  RopeStream streams[3];
  int32_t stream_count;
  Array positions;  // [batch or 1, tokens], optional: token i then takes row i
  int64_t positions_batch_stride;
  int64_t batch, tokens, head_dim;
  bool interleaved;
  bool transposed;  // apply the rotation's transpose, which is its gradient
};

struct RopeTables {
  Tensor cos, sin, positions;  // positions is optional
};

struct HeadNorms {
  Tensor q, k;  // [head_dim], each optional
  float eps, weight_offset;

  HeadNorm read(Context& context, const char* name, const Tensor& weight, int64_t head_dim) const {
    return {context.read_optional(name, weight, {head_dim}), eps, weight_offset};
  }
  void add_to(Context& context, RopeStream& for_q, RopeStream& for_k, int64_t head_dim) const {
    for_q.norm = read(context, "q_norm", q, head_dim);
    for_k.norm = read(context, "k_norm", k, head_dim);
  }
};

// An operator on a merged projection, with q and k normalised. The plain ops' signatures have no room for
// that.
template <class Operator>
struct WithHeadNorms {
  Operator plain;
  HeadNorms norms;

  void run(Context& context) const { plain.run(context, norms); }
};

// Assembles RopeArgs.
class Rotation {
 public:
  // `shape` is that of any of the tensors rotated, in `layout`.
  Rotation(Context& context, const Layout& layout, const Shape& shape, const Tensor& positions,
           bool interleaved, bool transposed)
      : context_(context), layout_(layout) {
    args_.batch = layout.batch(shape);
    args_.tokens = layout.tokens(shape);
    args_.head_dim = shape[3];
    args_.interleaved = interleaved;
    args_.transposed = transposed;
    if (!positions) return;
    const bool batched = shape_of("position_ids", positions, 1, 2).rank() == 2;
    const int64_t rows = batched && positions.shape[0] != 1 ? args_.batch : 1;
    const Shape expected = batched ? Shape{rows, args_.tokens} : Shape{args_.tokens};
    args_.positions = context.read("position_ids", positions, expected, kIndices);
    args_.positions_batch_stride = rows == 1 ? 0 : args_.tokens;
    position_count_ = expected.elements();
  }

  // A stream that these tables rotate: [N, R], [B, N, R], or rank 4 in the layout's order.
  RopeStream read_tables(const Tensor& cos, const Tensor& sin) const {
    const Shape& shape = shape_of("cos", cos, 2, 4);
    require(shape.rank() < 4 || layout_.heads(shape) == 1, "cos has shape ", shape,
            "; expected a head axis of 1");
    const int64_t width = shape.last();
    const Shape rank_4 = shape.rank() == 4   ? shape
                         : shape.rank() == 3 ? Shape{shape[0], shape[1], 1, width}
                                             : Shape{1, shape[0], 1, width};
    const Layout layout = shape.rank() == 4 ? layout_ : Layout("bshd");
    const int64_t batch = layout.batch(rank_4);
    const Heads strides = layout.view({}, rank_4);

    RopeStream s{};
    s.cos = context_.read("cos", cos, shape);
    s.sin = context_.read("sin", sin, shape);
    s.width = width;
    s.table_rows = layout.tokens(rank_4);
    s.table_row_stride = strides.token_stride;
    s.table_batch_stride = batch == 1 ? 0 : strides.batch_stride;
    require(batch == 1 || batch == args_.batch, "cos has shape ", shape, "; expected a batch axis of 1 or ",
            args_.batch);
    require(width % 2 == 0 && width <= args_.head_dim, "cos has shape ", shape,
            "; expected an even last axis of at most ", args_.head_dim);
    require(args_.positions || args_.batch == 0 || s.table_rows >= args_.tokens, "cos has shape ", shape,
            "; expected at least ", args_.tokens, " rows");
    context_.check_indices("position_ids", args_.positions, position_count_, s.table_rows);
    return s;
  }

  // Rotates `heads` heads by `tables`, or copies them if that is RopeStream{}.
  RopeStream& add(const RopeStream& tables, Heads source, Heads target, int64_t heads) {
    RopeStream& s = args_.streams[args_.stream_count++] = tables;
    s.source = source;
    s.target = target;
    s.groups = 1;
    s.heads = heads;
    return s;
  }

  // As `add`, from a merged projection to separate heads. The transposed rotation runs back.
  void add_merged(const RopeStream& tables, Heads merged, int64_t merged_group_stride, Heads separate,
                  int64_t heads, int64_t groups) {
    RopeStream& s = add(tables, merged, separate, heads / groups);
    s.groups = groups;
    s.source_group_stride = merged_group_stride;
    s.target_group_stride = s.heads * separate.head_stride;
    if (args_.transposed) {
      std::swap(s.source, s.target);
      std::swap(s.source_group_stride, s.target_group_stride);
    }
  }

  void launch() { context_.launch(&args_); }

 private:
  Context& context_;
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
  int64_t count(int part) const { return part == 0 ? heads : kv_heads; }  // parts 0 to 2 are q, k and v

  // The shape of one part of `qkv`.
  Shape shape_of_part(const Shape& qkv, int part) const {
    require(qkv.rank() == 3 && qkv[2] > 0 && qkv[2] % total() == 0, "qkv has shape ", qkv,
            "; expected rank 3 and a last axis of ", total(), " equal heads");
    return {qkv[0], qkv[1], count(part), qkv[2] / total()};
  }

  // Adds q, k and v, each with its tables and its separate heads. `qkv` is viewed as total() heads.
  void add_streams(Rotation& rotation, Heads qkv, const RopeStream (&tables)[3],
                   const Heads (&separate)[3]) const {
    const int64_t group_stride = total() / groups * qkv.head_stride;
    for (int part = 0; part < 3; ++part) {
      rotation.add_merged(tables[part], qkv, group_stride, separate[part], count(part), groups);
      qkv.base = qkv.base + count(part) / groups * qkv.head_stride;
    }
  }
};

}  // namespace pf
