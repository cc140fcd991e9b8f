// Rotary embedding. A pair (a, b) becomes (a cos[a] - b sin[a], b cos[b] + a sin[b]); the transposed
// rotation, which is the gradient, has (a cos[a] + b sin[b], b cos[b] - a sin[a]).
// A thread takes two vectors of channels, its "unit", in a few heads of one token, which share its tables.
#pragma once

#include <type_traits>

#include "api/rope.h"
#include "cuda/access.h"

namespace pf::cuda {

constexpr int kRopeHeads = 4, kRopeBlock = 128;

// Stream i has the blocks from first[i] on.
struct RopeBlocks {
  int64_t first[3];
};

PF_HOST_DEVICE inline int64_t units_per_head(const RopeArgs& a, int lanes) {
  return ceil_div(a.head_dim, 2 * lanes);
}

// Takes and returns a pair's sines; they become what multiplies each channel's partner.
PF_DEVICE void fold_signs(float& of_a, float& of_b, bool transposed) {
  const float a = -of_a, b = of_b;
  of_a = transposed ? b : a, of_b = transposed ? a : b;
}

template <class Access>
__global__ void __launch_bounds__(kRopeBlock)
    rope_kernel(const __grid_constant__ RopeArgs a, RopeBlocks blocks) {
  constexpr int kLanes = Access::kLanes, kNeighbour = kLanes > 1;
  const int64_t block = blockIdx.x;
  const int which = (block >= blocks.first[1]) + (block >= blocks.first[2]);
  const RopeStream& s = a.streams[which];
  int64_t index = (block - (which == 0 ? 0 : which == 1 ? blocks.first[1] : blocks.first[2])) * kRopeBlock;
  index += threadIdx.x;
  const int64_t unit = take_axis(index, units_per_head(a, kLanes));
  const int64_t head = take_axis(index, ceil_div(s.heads, kRopeHeads)) * kRopeHeads;
  const int64_t group = take_axis(index, s.groups), token = take_axis(index, a.tokens), batch = index;
  if (batch >= a.batch) return;

  // Interleaved partners are neighbours within a vector. Other partners are in the unit's other vector.
  const bool rotated = 2 * unit * kLanes < s.width, within = a.interleaved && kNeighbour;
  const bool apart = rotated && (within || !a.interleaved);
  const int64_t low = (apart ? unit : 2 * unit) * kLanes, high = low + (apart ? s.width / 2 : kLanes);
  const bool has_high = high < a.head_dim;

  const int64_t from = batch * s.source.batch_stride + token * s.source.token_stride +
                       group * s.source_group_stride + head * s.source.head_stride;
  typename Access::Raw x[kRopeHeads][2] = {};
  PF_UNROLL for (int h = 0; h < kRopeHeads; ++h) {
    if (head + h >= s.heads) continue;
    x[h][0] = Access::load(s.source.base, from + h * s.source.head_stride + low);
    if (has_high) x[h][1] = Access::load(s.source.base, from + h * s.source.head_stride + high);
  }

  if (rotated) {
    const int64_t position =
        a.positions ? a.positions.index_at(batch * a.positions_batch_stride + token) : token;
    Floats<kLanes> cos[2], turn[2] = {};
    if (0 <= position && position < s.table_rows) {
      const int64_t row = batch * s.table_batch_stride + position * s.table_row_stride;
      Access::with_dtype(s.cos.dtype, [&](auto table) {
        cos[0] = table.widen(table.load(s.cos, row + low)),
        cos[1] = table.widen(table.load(s.cos, row + high));
        turn[0] = table.widen(table.load(s.sin, row + low));
        turn[1] = table.widen(table.load(s.sin, row + high));
      });
    } else {
      PF_UNROLL for (int i = 0; i < kLanes; ++i) cos[0][i] = cos[1][i] = not_a_number();
    }
    // Lane i of vector v has its partner in vector v ^ kOther, lane i ^ kFlip.
    const auto rotate = [&](auto flip) {
      constexpr int kFlip = decltype(flip)::value, kOther = 1 - kFlip;
      PF_UNROLL for (int i = 0; i < kLanes; ++i) {
        const int v = i & kFlip, lane = i - v;
        fold_signs(turn[v][lane], turn[v ^ kOther][lane ^ kFlip], a.transposed);
      }
      PF_UNROLL for (int h = 0; h < kRopeHeads; ++h) {
        const Floats<kLanes> in[] = {Access::widen(x[h][0]), Access::widen(x[h][1])};
        PF_UNROLL for (int v = 0; v < 2; ++v) {
          Floats<kLanes> out;
          PF_UNROLL for (int i = 0; i < kLanes; ++i) {
            out[i] = in[v][i] * cos[v][i] + in[v ^ kOther][i ^ kFlip] * turn[v][i];
          }
          x[h][v] = Access::narrow(out);
        }
      }
    };
    within ? rotate(std::integral_constant<int, kNeighbour>{}) : rotate(std::integral_constant<int, 0>{});
  }

  const int64_t to = batch * s.target.batch_stride + token * s.target.token_stride +
                     group * s.target_group_stride + head * s.target.head_stride;
  PF_UNROLL for (int h = 0; h < kRopeHeads; ++h) {
    if (head + h >= s.heads) continue;
    Access::store(s.target.base, to + h * s.target.head_stride + low, x[h][0]);
    if (has_high) Access::store(s.target.base, to + h * s.target.head_stride + high, x[h][1]);
  }
}

inline bool fits_vectors(const RopeArgs& a, DType dtype, int64_t lanes) {
  bool fits = true;
  for (const RopeStream* s = a.streams; s < a.streams + a.stream_count; ++s) {
    const Heads &from = s->source, &to = s->target;
    fits &= s->cos.dtype == s->sin.dtype &&
            fits_vectors(lanes, dtype, {from.base, to.base}, {s->cos, s->sin},
                         {a.head_dim, s->width / 2, s->table_batch_stride, s->table_row_stride,
                          from.batch_stride, from.token_stride, from.head_stride, s->source_group_stride,
                          to.batch_stride, to.token_stride, to.head_stride, s->target_group_stride});
  }
  return fits;
}

inline Failure rope_rotate(const RopeArgs& a, void* stream) {
  const auto launch_with = [&](auto access) {
    using Access = decltype(access);
    RopeBlocks blocks;
    int64_t total = 0;
    for (int i = 0; i < 3; ++i) {
      blocks.first[i] = total;
      if (i >= a.stream_count) continue;
      const int64_t slices = a.streams[i].groups * ceil_div(a.streams[i].heads, kRopeHeads);
      total += ceil_div(a.batch * a.tokens * slices * units_per_head(a, Access::kLanes), kRopeBlock);
    }
    return launch(rope_kernel<Access>, total, dim3(kRopeBlock), stream, a, blocks);
  };
  const DType dtype = a.streams[0].source.base.dtype;
  const bool vectors = fits_vectors(a, dtype, lanes_of(dtype));
  // Vision towers have heads of 72, whose halves are whole vectors only at 64 bits.
  if (!vectors && size_of(dtype) == 2 && fits_vectors(a, dtype, 4)) {
    return dtype == DType::kBFloat16 ? launch_with(Vectors<BFloat16, 4>{})
                                     : launch_with(Vectors<Float16, 4>{});
  }
  return with_access(vectors, dtype, launch_with);
}

}  // namespace pf::cuda
