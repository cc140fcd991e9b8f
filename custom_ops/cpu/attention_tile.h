// A tile of queries against a block of keys, shared by forward and backward.
//
// Everything is held transposed, [key or channel][query], so that lanes are queries: softmax needs no
// reduction across lanes, and no head size leaves a lane idle.
#pragma once

#include "cpu/attention_group.h"
#include "cpu/dropout.h"
#include "cpu/gemm.h"

namespace pf::cpu::PF_ISA {

// A multiple of the tile height and of every vector width. A tile's scores then fit the first-level
// cache, and the product with V is deep enough to pay for rescaling its sums.
constexpr int64_t kKeyBlock = 96;

// Up to kTileWidth consecutive rows of a group.
struct QueryTile {
  const Group* group;
  Span rows, reach, common;  // the keys that any row reaches, and that all do
  int64_t width;             // rows, rounded up to whole vectors
  Span row_reach[kTileWidth];
  Array mask_rows[kTileWidth];
  uint32_t dropout_streams[kTileWidth];
  bool one_mask_row;  // as with a padding mask

  void place(const Group& g, Span span) {
    const AttentionArgs& a = *g.args;
    group = &g, rows = span, reach = g.reach(span), width = round_up(span.size(), kLanes);
    common = g.reach(span.begin).within(g.reach(span.end - 1));
    one_mask_row = true;
    for (int64_t i = 0; i < width; ++i) {
      const int64_t row = std::min(span.begin + i, span.end - 1);  // idle lanes repeat the last row
      row_reach[i] = g.reach(row);
      if (a.dropout) dropout_streams[i] = dropout_stream(a.seed, g.number_of(row));
      if (a.mask.rows.base) {
        mask_rows[i] = g.query_row(a.mask.rows, row);
        one_mask_row &= mask_rows[i].data == mask_rows[0].data;
      }
    }
  }

  // x * factor, both as [row][padded head size] with idle rows zeroed, and as [channel][kTileWidth].
  void gather(const Heads& x, float factor, float* natural, float* transposed) const {
    const int64_t size = group->args->head_dim, padded = round_up(size, kLanes);
    for (int64_t i = 0; i < rows.size(); ++i)
      widen(group->query_row(x, rows.begin + i), size, natural + i * padded, factor);
    std::fill(natural + rows.size() * padded, natural + width * padded, 0.f);
    transpose(natural, padded, width, padded, transposed, kTileWidth);
  }

  // Calls body(key, first lane, offset) for each vector of a [keys][kTileWidth] block.
  template <class Body>
  PF_INLINE void for_each(int64_t keys, Body body) const {
    for (int64_t lane = 0, end = width; lane < end; lane += kLanes) {
      for (int64_t key = 0; key < keys; ++key) body(key, lane, key * kTileWidth + lane);
    }
  }

  Vec dropout(int64_t key, int64_t lane) const {
    return dropout_factors(read<Bits>(dropout_streams + lane), key, group->args->dropout);
  }
};

// Forms scores, with the scratch that masks need.
class Scorer {
 public:
  // Fills scores[key][query] for k [keys][padded head size] and scaled queries [channel][query]. Returns
  // false, having done no product, if the mask hides them all. `cap_slopes` gets the soft cap's derivative.
  bool score(const QueryTile& tile, Span keys, const float* k, const float* queries, float* scores,
             float* cap_slopes = nullptr) {
    const AttentionArgs& a = *tile.group->args;
    const Effect effect = a.mask.rows.base ? read_mask(tile, keys) : Effect::kNone;
    if (effect == Effect::kHidesAll) return false;
    multiply({k, round_up(a.head_dim, kLanes), 1}, {queries, kTileWidth}, {scores, kTileWidth}, keys.size(),
             tile.width, a.head_dim);
    if (const float cap = a.softcap) {
      tile.for_each(keys.size(), [&](int64_t, int64_t, int64_t at) PF_LAMBDA {
        const Vec t = tanh(load(scores + at) / cap);
        store(scores + at, t * cap);
        if (cap_slopes) store(cap_slopes + at, 1 - t * t);
      });
    }
    if (effect == Effect::kSome) apply_mask(tile, keys.size(), scores);
    if (keys.begin < tile.common.begin || keys.end > tile.common.end) hide_out_of_reach(tile, keys, scores);
    return true;
  }

 private:
  enum class Effect { kNone, kSome, kHidesAll };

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
    return !any(visible) ? Effect::kHidesAll : any(altered) ? Effect::kSome : Effect::kNone;
  }

  void apply_mask(const QueryTile& tile, int64_t keys, float* scores) {
    const float *const mask = mask_, *const transposed = transposed_mask_;
    if (tile.one_mask_row) {
      return tile.for_each(keys, [&](int64_t key, int64_t, int64_t at) PF_LAMBDA {
        store(scores + at, masked(load(scores + at), splat(mask[key])));
      });
    }
    transpose(mask, kKeyBlock, tile.width, round_up(keys, kLanes), transposed_mask_, kTileWidth);
    tile.for_each(keys, [&](int64_t, int64_t, int64_t at) PF_LAMBDA {
      store(scores + at, masked(load(scores + at), load(transposed + at)));
    });
  }

  static void hide_out_of_reach(const QueryTile& tile, Span keys, float* scores) {
    int32_t begins[kTileWidth], ends[kTileWidth];
    for (int64_t i = 0; i < tile.width; ++i) {
      begins[i] = std::clamp<int64_t>(tile.row_reach[i].begin - keys.begin, 0, kKeyBlock);
      ends[i] = std::clamp<int64_t>(tile.row_reach[i].end - keys.begin, 0, kKeyBlock);
    }
    tile.for_each(keys.size(), [&](int32_t key, int64_t lane, int64_t at) PF_LAMBDA {
      store(scores + at, (read<Ints>(begins + lane) <= key) & (read<Ints>(ends + lane) > key)
                             ? load(scores + at)
                             : splat(-kInfinity));
    });
  }

  Scratch mask_{kTileWidth * kKeyBlock}, transposed_mask_{kTileWidth * kKeyBlock};
};

}  // namespace pf::cpu::PF_ISA
