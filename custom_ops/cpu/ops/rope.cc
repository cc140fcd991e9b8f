// Rotary embedding:  y[i] = x[i] cos[i] + x[partner of i] turn[i].
// `turn` is the sine with its signs folded in, made once a token for all heads. For a pair (a, b) it is
// (-sin[a], sin[b]); the transposed rotation, which is the gradient, has (sin[b], -sin[a]).
// A norm's gains are folded into both tables, which leaves each head one factor.
#include "api/rope.h"

#include <cmath>
#include <type_traits>

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"

namespace pf::cpu::PF_TARGET {
namespace {

constexpr int64_t kRopePrefetch = 384;  // elements ahead; a whole 4 KiB page ahead is 6% slower on Zen 3
constexpr int64_t kNormedHeads = 4;

// As for_each_vector, but a tail is covered by one more whole vector, which overlaps the one before.
template <class Body>
PF_INLINE void cover(int64_t length, Body body) {
  if (length < kLanes) return body(0, static_cast<int>(length));
  for (int64_t i = 0; i < length - kLanes; i += kLanes) body(i, Whole{});
  body(length - kLanes, Whole{});
}

// Fills `cos` and `turn` for one position.
void load_tables(const RopeArgs& a, const RopeStream& s, int64_t batch, int64_t position, float* cos,
                 float* turn) {
  const int64_t at = batch * s.table_batch_stride + position * s.table_row_stride;
  const int64_t half = s.width / 2;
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

void load_gains(const RopeArgs& a, const RopeStream& s, float* gain, float* partner_gain) {
  widen(s.norm.weight, a.head_dim, gain);
  for (int64_t i = 0; i < a.head_dim; ++i) gain[i] += s.norm.weight_offset;
  const int64_t half = s.width / 2;
  for (int64_t i = 0; i < s.width; ++i)
    partner_gain[i] = gain[a.interleaved ? i ^ 1 : i < half ? i + half : i - half];
}

// cos[i] *= gain[i];  turn[i] *= gain[partner of i]
void fold_gains(const float* gain, const float* partner_gain, int64_t width, float* cos, float* turn) {
  for (int64_t i = 0; i < width; i += kLanes) {
    store(cos + i, load(cos + i) * load(gain + i));
    store(turn + i, load(turn + i) * load(partner_gain + i));
  }
}

// A head's row that multiplies what is stored in it.
template <class R>
struct ScaledRow {
  R row;
  float factor;

  template <class Lanes>
  PF_INLINE void store(int64_t i, Vec y, Lanes lanes) const {
    row.store(i, y * factor, lanes);
  }
};

// Pairs are neighbours.
template <class R, class Out>
PF_INLINE void rotate_interleaved(R x, Out y, const float* cos, const float* turn, int64_t width) {
  cover(width, [&](int64_t i, auto lanes) PF_LAMBDA {
    const Vec pairs = x.load(i, lanes);
    y.store(i, pairs * load(cos + i) + swap_lanes<1>(pairs, AllLanes{}) * load(turn + i), lanes);
  });
}

// Pairs are `half` apart.
template <class R, class Out>
PF_INLINE void rotate_halves(R x, Out y, const float* cos, const float* turn, int64_t half) {
  cover(half, [&](int64_t i, auto lanes) PF_LAMBDA {
    const int64_t j = i + half;
    const Vec a = x.load(i, lanes), b = x.load(j, lanes);
    y.store(i, a * load(cos + i) + b * load(turn + i), lanes);
    y.store(j, b * load(cos + j) + a * load(turn + j), lanes);
  });
}

// Alternating between the halves a vector at a time confuses the hardware's prefetcher, so where `half`
// allows it they are taken in runs of this many.
constexpr int kRunVectors = 4;

template <class R, class Out>
PF_INLINE void rotate_halves_in_runs(R x, Out y, const float* cos, const float* turn, int64_t half) {
  for (int64_t i = 0; i < half; i += kRunVectors * kLanes) {
    Vec runs[2][kRunVectors];
    PF_UNROLL for (int side = 0; side < 2; ++side) {
      PF_UNROLL for (int v = 0; v < kRunVectors; ++v) runs[side][v] = x.load(i + side * half + v * kLanes);
    }
    PF_UNROLL for (int side = 0; side < 2; ++side) {
      PF_UNROLL for (int v = 0; v < kRunVectors; ++v) {
        const int64_t at = i + side * half + v * kLanes;
        y.store(at, runs[side][v] * load(cos + at) + runs[1 - side][v] * load(turn + at), Whole{});
      }
    }
  }
}

template <class R, class Out>
PF_INLINE void rotate_head(R x, Out y, const float* cos, const float* turn, int64_t width, bool interleaved) {
  const int64_t half = width / 2;
  if (interleaved) {
    rotate_interleaved(x, y, cos, turn, width);
  } else if (half % (kRunVectors * kLanes) == 0) {
    rotate_halves_in_runs(x, y, cos, turn, half);
  } else {
    rotate_halves(x, y, cos, turn, half);
  }
}

// Copies the channels that are not rotated.
template <class R>
PF_INLINE void copy_channels(R x, R y, int64_t begin, int64_t end) {
  if constexpr (std::is_same_v<R, StreamedRow>) {
    for (int64_t i = begin; i < end; i += kLanes) y.store(i, x.load(i), Whole{});
  } else if (begin < end) {
    std::memcpy(y.data + begin, x.data + begin, (end - begin) * sizeof(*x.data));
  }
}

// The two halves are read and written in turn, which the hardware's prefetcher follows poorly. A 16-bit head
// has too few lines for asking to pay.
template <class R>
PF_INLINE void prefetch_heads(R x, R y, int64_t head_dim) {
  for (int64_t i = 0; sizeof(*x.data) == 4 && i < head_dim; i += kLineFloats) {
    __builtin_prefetch(x.data + kRopePrefetch + i);
    if constexpr (!std::is_same_v<R, StreamedRow>) __builtin_prefetch(y.data + kRopePrefetch + i);
  }
}

// One token, and its tables.
struct Token {
  int64_t batch, index;
  const float *cos, *turn;
  const float* gain;  // null without a norm
};

// Finds the factors of a run of heads before any is rotated, so that the square roots overlap.
template <class R>
PF_INLINE void rotate_normed_heads(const RopeArgs& a, const RopeStream& s, const Token& token, R x, R y) {
  const int64_t width = s.width, head_dim = a.head_dim;
  const int64_t source_stride = s.source.head_stride, target_stride = s.target.head_stride;
  for (int64_t first = 0; first < s.heads; first += kNormedHeads) {
    const int64_t count = std::min(kNormedHeads, s.heads - first);
    float factors[kNormedHeads];
    R ahead = x;
    for (int64_t head = 0; head < count; ++head, ahead.data += source_stride) {
      const float squares = sum_over(head_dim, [&](int64_t i, auto lanes) PF_LAMBDA {
        const Vec value = ahead.load(i, lanes);
        return value * value;
      });
      factors[head] = 1 / std::sqrt(squares / head_dim + s.norm.eps);
    }
    for (int64_t head = 0; head < count; ++head, x.data += source_stride, y.data += target_stride) {
      const ScaledRow<R> out{y, factors[head]};
      prefetch_heads(x, y, head_dim);
      if (width != 0) rotate_head(x, out, token.cos, token.turn, width, a.interleaved);
      for_each_vector(head_dim - width, [&](int64_t i, auto lanes) PF_LAMBDA {
        out.store(width + i, x.load(width + i, lanes) * load(token.gain + width + i), lanes);
      });
    }
  }
}

template <class R>
void rotate_heads(Tag<R>, const RopeArgs& a, const RopeStream& s, const Token& token) {
  const int64_t width = s.width, head_dim = a.head_dim, heads = s.heads;
  const int64_t source_stride = s.source.head_stride, target_stride = s.target.head_stride;
  const bool interleaved = a.interleaved;
  const float *const cos = token.cos, *const turn = token.turn;
  for (int64_t group = 0; group < s.groups; ++group) {
    R x(s.source.row(token.batch, token.index, 0) + group * s.source_group_stride);
    R y(s.target.row(token.batch, token.index, 0) + group * s.target_group_stride);
    if (token.gain) {
      rotate_normed_heads(a, s, token, x, y);
      continue;
    }
    for (int64_t head = 0; head < heads; ++head) {
      prefetch_heads(x, y, head_dim);
      if (width != 0) rotate_head(x, y, cos, turn, width, interleaved);
      copy_channels(x, y, width, head_dim);
      x.data += source_stride;
      y.data += target_stride;
    }
  }
}

// `large` says that the job outgrows a core's own caches.
void rotate_token(const RopeArgs& a, const RopeStream& s, const Token& token, bool large) {
  const bool whole_lines = starts_a_line_of_floats(s.target.base) && a.head_dim % kLineFloats == 0 &&
                           s.width / 2 % kLineFloats == 0;
  if (large && whole_lines) {
    rotate_heads(Tag<StreamedRow>{}, a, s, token);
  } else {
    with_row_type(s.source.base.dtype, [&](auto type) { rotate_heads(type, a, s, token); });
  }
}

bool same_tables(const RopeStream& s, const RopeStream& t) {
  return s.cos.data == t.cos.data && s.sin.data == t.sin.data && s.width == t.width &&
         s.table_batch_stride == t.table_batch_stride && s.table_row_stride == t.table_row_stride;
}

// Rows number the (batch, token) pairs in the order in which they lie in memory.
void rotate_rows(const RopeArgs& a, int64_t begin, int64_t end, bool large) {
  const bool batch_first = a.streams[0].source.batch_stride >= a.streams[0].source.token_stride;
  const int64_t padded = round_up(a.head_dim, kLanes) + kLanes;
  const Scratch tables((2 + 2 * a.stream_count) * padded);
  std::fill_n(tables.data(), (2 + 2 * a.stream_count) * padded, 0.f);
  float *const cos = tables, *const turn = tables + padded;
  const auto gain_of = [&](int stream) { return tables + (2 + 2 * stream) * padded; };  // then the partners'
  for (int i = 0; i < a.stream_count; ++i) {
    if (a.streams[i].norm.weight) load_gains(a, a.streams[i], gain_of(i), gain_of(i) + padded);
  }

  for (int64_t row = begin; row < end; ++row) {
    const int64_t batch = batch_first ? row / a.tokens : row % a.batch;
    const int64_t index = batch_first ? row % a.tokens : row / a.batch;
    const int64_t position =
        a.positions ? a.positions.index_at(batch * a.positions_batch_stride + index) : index;
    const RopeStream* loaded = nullptr;
    for (int i = 0; i < a.stream_count; ++i) {
      const RopeStream& s = a.streams[i];
      if (s.width != 0 && !(loaded && same_tables(*loaded, s))) {
        load_tables(a, s, batch, position, cos, turn);
        loaded = &s;
      }
      const float* const gain = s.norm.weight ? gain_of(i) : nullptr;
      if (gain) {
        fold_gains(gain, gain + padded, s.width, cos, turn);
        loaded = nullptr;
      }
      rotate_token(a, s, {batch, index, cos, turn, gain}, large);
    }
  }
  if (large) fence();
}

}  // namespace

void rope_rotate(const RopeArgs& a) {
  int64_t heads = 0;
  for (int i = 0; i < a.stream_count; ++i) heads += a.streams[i].groups * a.streams[i].heads;
  const int64_t rows = a.batch * a.tokens, row_elements = heads * a.head_dim;
  const bool large = rows * row_elements >= kMinStreamedFloats;
  parallel_rows(rows, row_elements, [&](int64_t begin, int64_t end) { rotate_rows(a, begin, end, large); });
}

}  // namespace pf::cpu::PF_TARGET
