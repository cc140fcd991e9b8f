// A tile of queries against a block of keys, shared by forward and backward.
//
// Everything is held transposed, [key or channel][query], so that lanes are queries: softmax needs no
// reduction across lanes, and no head_dim leaves a lane idle.
#pragma once

#include "cpu/gemm/tile.h"
#include "cpu/ops/attention/dropout.h"
#include "cpu/ops/attention/group.h"

namespace pf::cpu::PF_TARGET {

constexpr int kTileQueries = std::max(kTileN, 16);  // whole tiles, and whole panels for a matrix unit

// A multiple of the tile height and of every vector width. A tile's scores then fit the first-level
// cache, and the product with V is deep enough to pay for rescaling its sums.
constexpr int64_t kKeyBlock = kLanes == 8 ? 192 : 96;

// Up to kTileQueries consecutive rows of a group.
struct QueryTile {
  const Group* group;
  Span rows;
  Span key_range;    // the keys that any row sees
  Span common_keys;  // the keys that every row sees
  int64_t width;     // rows, rounded up to whole vectors
  Span row_key_range[kTileQueries];
  Array mask_rows[kTileQueries];
  uint32_t dropout_streams[kTileQueries];
  bool one_mask_row;  // as with a padding mask

  void place(const Group& g, Span span) {
    const AttentionArgs& a = *g.args;
    group = &g;
    rows = span;
    key_range = g.key_range(span);
    width = round_up(span.size(), kLanes);
    common_keys = g.key_range(span.begin).within(g.key_range(span.end - 1));
    one_mask_row = true;
    for (int64_t i = 0; i < width; ++i) {
      const int64_t row = std::min(span.begin + i, span.end - 1);  // idle lanes repeat the last row
      row_key_range[i] = g.key_range(row);
      if (a.dropout) dropout_streams[i] = dropout_stream(a.seed, g.number_of(row));
      if (a.mask.rows.base) {
        mask_rows[i] = g.query_row(a.mask.rows, row);
        one_mask_row &= mask_rows[i].data == mask_rows[0].data;
      }
    }
  }

  // x * factor, both as [row][padded head_dim] with idle rows zeroed, and as [channel][kTileQueries].
  void gather(const Heads& x, float factor, float* natural, float* transposed) const {
    const int64_t head_dim = group->args->head_dim, padded = round_up(head_dim, kLanes);
    for (int64_t i = 0; i < rows.size(); ++i)
      widen(group->query_row(x, rows.begin + i), head_dim, natural + i * padded, factor);
    std::fill(natural + rows.size() * padded, natural + width * padded, 0.f);
    transpose(natural, padded, width, padded, transposed, kTileQueries);
  }

  // Calls body(key, first lane, offset) for each vector of a [keys][kTileQueries] block.
  template <class Body>
  PF_INLINE void for_each(int64_t keys, Body body) const {
    for (int64_t lane = 0, end = width; lane < end; lane += kLanes) {
      for (int64_t key = 0; key < keys; ++key) body(key, lane, key * kTileQueries + lane);
    }
  }

  Vec dropout(int64_t key, int64_t lane) const {
    return dropout_factors(read<Bits>(dropout_streams + lane), key, group->args->dropout);
  }
};

// Finishes a tile's scores, with the scratch that masks need.
class Scorer {
 public:
  // False if the mask hides all these keys, which then need no product.
  bool sees_any(const QueryTile& tile, Span keys) {
    effect_ = tile.group->args->mask.rows.base ? read_mask(tile, keys) : Effect::kNone;
    return effect_ != Effect::kHidesAll;
  }

  // Follows `sees_any`, for the products in scores[key][query]. `cap_slopes` gets the soft cap's derivative.
  void cap_and_mask(const QueryTile& tile, Span keys, float* scores, float* cap_slopes = nullptr) {
    const AttentionArgs& a = *tile.group->args;
    if (a.softcap) apply_softcap(tile, keys.size(), a.softcap, scores, cap_slopes);
    if (effect_ == Effect::kSome) apply_mask(tile, keys.size(), scores);
    if (keys.begin < tile.common_keys.begin || keys.end > tile.common_keys.end)
      hide_out_of_range(tile, keys, scores);
  }

 private:
  enum class Effect { kNone, kSome, kHidesAll };

  // score = cap tanh(score / cap)
  static PF_INLINE void apply_softcap(const QueryTile& tile, int64_t keys, float cap, float* scores,
                                      float* cap_slopes) {
    tile.for_each(keys, [&](int64_t, int64_t, int64_t at) PF_LAMBDA {
      const Vec t = tanh(load(scores + at) / cap);
      store(scores + at, t * cap);
      if (cap_slopes) store(cap_slopes + at, 1 - t * t);
    });
  }

  // Widens the tile's part of the mask into mask_, as [query][kKeyBlock].
  Effect read_mask(const QueryTile& tile, Span keys) {
    const int64_t stride = tile.group->args->mask.key_stride;
    Ints visible = {}, altered = {};
    for (int64_t i = 0; i < (tile.one_mask_row ? 1 : tile.width); ++i) {
      float* const bias = mask_ + i * kKeyBlock;
      load_mask(tile.mask_rows[i] + keys.begin * stride, stride, keys.size(), bias);
      for_each_vector(keys.size(), [&](int64_t key, auto lanes) PF_LAMBDA {
        visible |= fill_tail(load(bias + key), lanes, -kInfinity) != -kInfinity;
        altered |= fill_tail(load(bias + key), lanes, 0) != 0;
      });
    }
    if (!any(visible)) return Effect::kHidesAll;
    return any(altered) ? Effect::kSome : Effect::kNone;
  }

  void apply_mask(const QueryTile& tile, int64_t keys, float* scores) {
    const float *const mask = mask_, *const transposed = transposed_mask_;
    if (tile.one_mask_row) {
      return tile.for_each(keys, [&](int64_t key, int64_t, int64_t at) PF_LAMBDA {
        store(scores + at, masked(load(scores + at), splat(mask[key])));
      });
    }
    transpose(mask, kKeyBlock, tile.width, round_up(keys, kLanes), transposed_mask_, kTileQueries);
    tile.for_each(keys, [&](int64_t, int64_t, int64_t at) PF_LAMBDA {
      store(scores + at, masked(load(scores + at), load(transposed + at)));
    });
  }

  static void hide_out_of_range(const QueryTile& tile, Span keys, float* scores) {
    int32_t begins[kTileQueries], ends[kTileQueries];
    for (int64_t i = 0; i < tile.width; ++i) {
      begins[i] = std::clamp<int64_t>(tile.row_key_range[i].begin - keys.begin, 0, kKeyBlock);
      ends[i] = std::clamp<int64_t>(tile.row_key_range[i].end - keys.begin, 0, kKeyBlock);
    }
    tile.for_each(keys.size(), [&](int32_t key, int64_t lane, int64_t at) PF_LAMBDA {
      const Ints in_range = (read<Ints>(begins + lane) <= key) & (read<Ints>(ends + lane) > key);
      store(scores + at, in_range ? load(scores + at) : splat(-kInfinity));
    });
  }

  Effect effect_ = Effect::kNone;
  Scratch mask_{kTileQueries * kKeyBlock}, transposed_mask_{kTileQueries * kKeyBlock};
};

}  // namespace pf::cpu::PF_TARGET
