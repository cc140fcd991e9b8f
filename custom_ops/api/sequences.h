// The sequences of an operator that carries a state along each.
#pragma once

#include "api/context.h"

namespace pf {

// `count` runs of rows: of one length, or packed and cut up by `offsets`.
struct Sequences {
  int64_t count, rows;  // `rows` counts all tokens
  Array offsets;        // [count + 1], optional

  int64_t begin(int64_t i) const { return offsets ? offsets.index_at(i) : count ? i * (rows / count) : 0; }
  int64_t length(int64_t i) const { return begin(i + 1) - begin(i); }
  int64_t used_rows() const { return begin(count); }  // the rest are padding
};

inline Array read_offsets(Context& context, const char* name, const Tensor& x, int64_t sequences,
                          int64_t tokens) {
  const Array offsets = context.read(name, x, {sequences + 1}, kIndices);
  int64_t previous = 0;
  for (int64_t i = 0; context.on_host() && i <= sequences; ++i) {
    const int64_t offset = offsets.index_at(i);
    require(previous <= offset && offset <= (i ? tokens : 0), name, " holds ", offset,
            "; expected offsets that start at 0, never fall and stay within ", tokens, " tokens");
    previous = offset;
  }
  return offsets;
}

// Of a tensor [batch, tokens, ...] that is not empty.
inline Sequences read_sequences(Context& context, const Shape& shape, const Tensor& offsets) {
  require(!shape.is_empty(), "an input has shape ", shape, "; expected no empty axis");
  if (!offsets) return {shape[0], shape[0] * shape[1], {}};
  require(shape[0] == 1, "the batch is ", shape[0], "; expected 1, with cu_seqlens");
  const int64_t count = shape_of("cu_seqlens", offsets, 1, 1)[0] - 1;
  require(count > 0, "cu_seqlens has no sequence");
  return {count, shape[1], read_offsets(context, "cu_seqlens", offsets, count, shape[1])};
}

}  // namespace pf
