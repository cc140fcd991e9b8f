// Rotary embedding. A pair (a, b) becomes (a cos[a] - b sin[a], b cos[b] + a sin[b]); the transposed
// rotation, which is the gradient, has (a cos[a] + b sin[b], b cos[b] - a sin[a]).
// A thread takes two vectors of channels, its "unit", in a few heads of one token, which share its tables.
// To normalise heads first, the threads of their units form a team, which sums the squares from registers.
#pragma once

#include <type_traits>

#include "api/rope.h"
#include "cuda/norm.h"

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

// Left to choose its own number of blocks to a multiprocessor, the compiler spills on sm_75.
template <class Access, bool kNorms>
__global__ void __launch_bounds__(kRopeBlock, 4)
    rope_kernel(const __grid_constant__ RopeArgs a, RopeBlocks blocks) {
  constexpr int kLanes = Access::kLanes, kNeighbour = kLanes > 1;
  const int64_t block = blockIdx.x;
  const int which = (block >= blocks.first[1]) + (block >= blocks.first[2]);
  const RopeStream& s = a.streams[which];
  int64_t index = block - (which == 0 ? 0 : which == 1 ? blocks.first[1] : blocks.first[2]);
  index = kNorms ? index * blockDim.y + threadIdx.y : index * kRopeBlock + threadIdx.x;
  const int64_t unit = kNorms ? threadIdx.x : take_axis(index, units_per_head(a, kLanes));
  const int64_t head = take_axis(index, ceil_div(s.heads, kRopeHeads)) * kRopeHeads;
  const int64_t group = take_axis(index, s.groups), token = take_axis(index, a.tokens), batch = index;
  const bool spare = batch >= a.batch || unit >= units_per_head(a, kLanes);  // it only joins its team's sum

  // Interleaved partners are neighbours within a vector. Other partners are in the unit's other vector.
  const bool rotated = 2 * unit * kLanes < s.width, within = a.interleaved && kNeighbour;
  const bool apart = rotated && (within || !a.interleaved);
  const int64_t low = (apart ? unit : 2 * unit) * kLanes, high = low + (apart ? s.width / 2 : kLanes);
  const bool has_high = high < a.head_dim;

  const int64_t from = batch * s.source.batch_stride + token * s.source.token_stride +
                       group * s.source_group_stride + head * s.source.head_stride;
  typename Access::Raw x[kRopeHeads][2] = {};
  PF_UNROLL for (int h = 0; h < kRopeHeads; ++h) {
    if (spare || head + h >= s.heads) continue;
    x[h][0] = Access::load(s.source.base, from + h * s.source.head_stride + low);
    if (has_high) x[h][1] = Access::load(s.source.base, from + h * s.source.head_stride + high);
  }

  const bool normed = kNorms && s.norm.weight;  // the same in a whole block
  Floats<kRopeHeads> factor{};
  if (normed) {
    PF_UNROLL for (int h = 0; h < kRopeHeads; ++h) {
      const Floats<kLanes> in[] = {Access::widen(x[h][0]), Access::widen(x[h][1])};
      PF_UNROLL for (int i = 0; i < kLanes; ++i) factor[h] += in[0][i] * in[0][i] + in[1][i] * in[1][i];
    }
    factor = sum_over_team(factor);
    PF_UNROLL for (int h = 0; h < kRopeHeads; ++h) factor[h] = rsqrtf(factor[h] / a.head_dim + s.norm.eps);
  }
  if (spare) return;

  Floats<kLanes> gain[2] = {};
  if (normed) gain[0] = load_gain<Access>(s.norm.weight, s.norm.weight_offset, low);
  if (normed && has_high) gain[1] = load_gain<Access>(s.norm.weight, s.norm.weight_offset, high);
  const auto input = [&](int h, int v) {  // unrounded
    Floats<kLanes> in = Access::widen(x[h][v]);
    PF_UNROLL for (int i = 0; i < kLanes; ++i) in[i] = normed ? in[i] * factor[h] * gain[v][i] : in[i];
    return in;
  };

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
        const Floats<kLanes> in[] = {input(h, 0), input(h, 1)};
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
  } else if (normed) {
    PF_UNROLL for (int h = 0; h < kRopeHeads; ++h) {
      PF_UNROLL for (int v = 0; v < 2; ++v) x[h][v] = Access::narrow(input(h, v));
    }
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
            fits_vectors(lanes, dtype, {from.base, to.base}, {s->cos, s->sin, s->norm.weight},
                         {a.head_dim, s->width / 2, s->table_batch_stride, s->table_row_stride,
                          from.batch_stride, from.token_stride, from.head_stride, s->source_group_stride,
                          to.batch_stride, to.token_stride, to.head_stride, s->target_group_stride});
  }
  return fits;
}

inline Failure rope_rotate(const RopeArgs& a, void* stream) {
  const bool norms = std::any_of(a.streams, a.streams + a.stream_count,
                                 [](const RopeStream& s) { return bool(s.norm.weight); });
  if (norms && a.transposed) return "there is no CUDA kernel for the gradient of a norm within RoPE";
  if (norms && a.head_dim > 2 * kRopeBlock) return "a head is too large to normalise within RoPE";
  const auto launch_with = [&](auto access) {
    using Access = decltype(access);
    const int64_t units = units_per_head(a, Access::kLanes);
    const dim3 block = norms ? teams_of_at_least(units, kRopeBlock) : dim3(kRopeBlock);
    RopeBlocks blocks;
    int64_t total = 0;
    for (int i = 0; i < 3; ++i) {
      blocks.first[i] = total;
      if (i >= a.stream_count) continue;
      const int64_t slices = a.streams[i].groups * ceil_div(a.streams[i].heads, kRopeHeads);
      total += ceil_div(a.batch * a.tokens * slices * (norms ? block.x : units), kRopeBlock);
    }
    return launch(norms ? rope_kernel<Access, true> : rope_kernel<Access, false>, total, block, stream, a,
                  blocks);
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
