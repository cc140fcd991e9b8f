// Rotary embedding:  y[i] = x[i] cos[i] + x[partner of i] turn[i].
// `turn` is the sine with its signs folded in, made once a token for all heads. For a pair (a, b) it is
// (-sin[a], sin[b]); the transposed rotation, which is the gradient, has (sin[b], -sin[a]).
#pragma once

#include "cpu/parallel.h"

namespace pf::cpu::PF_ISA {

constexpr int64_t kRopePrefetch = 1024;  // elements ahead

// As for_each_vector, but a tail is covered by one more whole vector, which overlaps the one before.
template <class Body>
PF_INLINE void cover(int64_t length, Body body) {
  if (length < kLanes) return body(0, static_cast<int>(length));
  for (int64_t i = 0; i < length - kLanes; i += kLanes) body(i, Whole{});
  body(length - kLanes, Whole{});
}

inline void load_tables(const RopeArgs& a, const RopeStream& s, int64_t batch, int64_t position, float* cos,
                        float* turn) {
  const int64_t at = batch * s.table_batch_stride + position * s.table_row_stride, half = s.width / 2;
  widen(s.cos + at, s.width, cos);
  const MixedRow sin(s.sin + at);
  const Row<float> out(floats(turn));
  if (a.interleaved) {
    const Vec signs = (lane_numbers() & 1) != 0 ? splat(1) : splat(-1);
    cover(s.width, [&](int64_t i, auto lanes) PF_LAMBDA {
      const Vec signed_sin = sin.load(i, lanes) * signs;
      out.store(i, a.transposed ? swap_lanes<1>(signed_sin, AllLanes{}) : signed_sin, lanes);
    });
  } else {
    const int64_t negated = a.transposed ? half : 0;
    cover(half, [&](int64_t i, auto lanes) PF_LAMBDA {
      out.store(negated + i, -sin.load(i, lanes), lanes);
      out.store(half - negated + i, sin.load(half + i, lanes), lanes);
    });
  }
}

template <class R>
PF_INLINE void rotate_head(R x, R y, const float* cos, const float* turn, int64_t width, bool interleaved) {
  if (interleaved) {
    return cover(width, [&](int64_t i, auto lanes) PF_LAMBDA {
      const Vec pairs = x.load(i, lanes);
      y.store(i, pairs * load(cos + i) + swap_lanes<1>(pairs, AllLanes{}) * load(turn + i), lanes);
    });
  }
  // Alternating between the halves a vector at a time confuses the hardware's prefetcher.
  constexpr int kRun = 4;
  const int64_t half = width / 2;
  if (half % (kRun * kLanes) == 0) {
    for (int64_t i = 0; i < half; i += kRun * kLanes) {
      Vec runs[2][kRun];
      PF_UNROLL for (int v = 0; v < 2 * kRun; ++v) runs[v / kRun][v % kRun] =
          x.load(i + v / kRun * half + v % kRun * kLanes);
      PF_UNROLL for (int side = 0; side < 2; ++side) {
        PF_UNROLL for (int v = 0; v < kRun; ++v) {
          const int64_t at = i + side * half + v * kLanes;
          y.store(at, runs[side][v] * load(cos + at) + runs[1 - side][v] * load(turn + at), Whole{});
        }
      }
    }
    return;
  }
  cover(half, [&](int64_t i, auto lanes) PF_LAMBDA {
    const int64_t j = i + half;
    const Vec a = x.load(i, lanes), b = x.load(j, lanes);
    y.store(i, a * load(cos + i) + b * load(turn + i), lanes);
    y.store(j, b * load(cos + j) + a * load(turn + j), lanes);
  });
}

inline void rotate_token(const RopeArgs& a, const RopeStream& s, int64_t batch, int64_t token,
                         const float* cos, const float* turn, bool large) {
  const auto rotate = [&](auto tag) {
    using R = typename decltype(tag)::Type;
    const int64_t width = s.width, kept = a.head_dim - width, heads = s.heads;
    const int64_t source_stride = s.source.head_stride, target_stride = s.target.head_stride;
    const bool interleaved = a.interleaved;
    for (int64_t group = 0; group < s.groups; ++group) {
      R x(s.source.row(batch, token, 0) + group * s.source_group_stride);
      R y(s.target.row(batch, token, 0) + group * s.target_group_stride);
      for (int64_t head = 0; head < heads; ++head, x.data += source_stride, y.data += target_stride) {
        if (large) {  // the two halves are read in turn, which the hardware's prefetcher follows poorly
          for (int64_t i = 0; i < width + kept; i += kLineFloats)
            __builtin_prefetch(x.data + kRopePrefetch + i);
        }
        if (width) rotate_head(x, y, cos, turn, width, interleaved);
        if constexpr (std::is_same_v<R, StreamedRow>) {
          for (int64_t i = width; i < width + kept; i += kLanes) y.store(i, x.load(i), Whole{});
        } else if (kept) {
          std::memcpy(y.data + width, x.data + width, kept * sizeof(*x.data));
        }
      }
    }
  };
  const bool whole_lines =
      starts_a_line_of_floats(s.target.base) && (a.head_dim | s.width / 2) % kLineFloats == 0;
  large&& whole_lines ? rotate(Tag<StreamedRow>{}) : with_row_type(s.source.base.dtype, rotate);
}

inline void run(const RopeArgs& a) {
  int64_t heads = 0;
  for (int i = 0; i < a.stream_count; ++i) heads += a.streams[i].groups * a.streams[i].heads;
  const bool large = a.batch * a.tokens * heads * a.head_dim >= kMinStreamedFloats;
  const bool batch_first =
      a.streams[0].source.batch_stride >= a.streams[0].source.token_stride;  // follow memory
  parallel_rows(a.batch * a.tokens, heads * a.head_dim, [&](int64_t begin, int64_t end) {
    const int64_t padded = round_up(a.head_dim, kLanes) + kLanes;
    const Scratch cos(2 * padded);
    float* const turn = cos + padded;
    std::fill_n(+cos, 2 * padded, 0.f);
    for (int64_t row = begin; row < end; ++row) {
      const int64_t batch = batch_first ? row / a.tokens : row % a.batch,
                    token = batch_first ? row % a.tokens : row / a.batch;
      const int64_t position =
          a.positions ? a.positions.index_at(batch * a.positions_batch_stride + token) : token;
      const RopeStream* loaded = nullptr;
      for (const RopeStream* s = a.streams; s < a.streams + a.stream_count; ++s) {
        const bool same_tables = loaded && loaded->cos.data == s->cos.data &&
                                 loaded->sin.data == s->sin.data && loaded->width == s->width &&
                                 loaded->table_batch_stride == s->table_batch_stride &&
                                 loaded->table_row_stride == s->table_row_stride;
        if (s->width && !same_tables) load_tables(a, *(loaded = s), batch, position, cos, turn);
        rotate_token(a, *s, batch, token, cos, turn, large);
      }
    }
    if (large) fence();
  });
}

}  // namespace pf::cpu::PF_ISA
