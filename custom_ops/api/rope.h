// Rotary embedding.
#pragma once

#include "api/array.h"

namespace pf {

// One tensor's heads, rotated from source to target. Heads come in `groups` runs of `heads`, as a
// merged projection interleaves them.
struct RopeStream {
  Heads source, target;
  int64_t groups, heads, source_group_stride, target_group_stride;
  Array cos, sin;  // [batch or 1, table_rows, width]
  int64_t table_batch_stride, table_row_stride, table_rows;
  int64_t width;  // channels rotated; the rest, or all if this is 0, are copied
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

}  // namespace pf
