// Flash attention. For each block of keys, with s its scores:
//   peak' = max(peak, max s);  p = exp(s - peak');  r = exp(peak - peak')
//   sum' = r sum + sum p;      out' = r out + p V
// and at the end, out / sum.
#pragma once

#include <memory>

#include "cpu/attention_tile.h"

namespace pf::cpu::PF_ISA {

// Turns a block's scores into p in place, advances peaks and sums, and leaves r in `factors`.
inline void advance_softmax(float* scores, int64_t keys, int64_t width, float* peaks, float* sums,
                            float* factors) {
  for (int64_t lane = 0; lane < width; lane += kLanes) {
    float* const column = scores + lane;
    const Vec old_peak = load(peaks + lane);
    Vec chains[4] = {old_peak, old_peak, old_peak, old_peak};
    int64_t key = 0;
    for (; key + 4 <= keys; key += 4) {
      PF_UNROLL for (int i = 0; i < 4; ++i) chains[i] = max(load(column + (key + i) * kTileWidth), chains[i]);
    }
    for (; key < keys; ++key) chains[0] = max(load(column + key * kTileWidth), chains[0]);
    const Vec peak = max(max(chains[0], chains[1]), max(chains[2], chains[3])), shift = shift_for(peak);
    Vec sum = {};
    for (key = 0; key < keys; ++key) {
      const Vec weight = exp_no_overflow(load(column + key * kTileWidth) - shift);
      store(column + key * kTileWidth, weight);
      sum += weight;
    }
    const Vec factor = rescaling(old_peak, peak);
    store(peaks + lane, peak);
    store(sums + lane, load(sums + lane) * factor + sum);
    store(factors + lane, factor);
  }
}

// Each block of K and V is widened once and then meets every tile of `rows`.
inline void attend_rows(const Group& g, Span rows) {
  const AttentionArgs& a = *g.args;
  const FlushSubnormals flush;
  const int64_t padded = round_up(a.head_dim, kLanes), tile_floats = padded * kTileWidth;
  const int64_t count = ceil_div(rows.size(), kTileWidth);
  const std::unique_ptr<QueryTile[]> tiles(new QueryTile[count]);
  const Scratch queries(count * tile_floats), outputs(count * tile_floats), natural(tile_floats);
  const Scratch peaks(count * kTileWidth), sums(count * kTileWidth), factors(kTileWidth);
  const Scratch k(kKeyBlock * padded), v(kKeyBlock * padded), scores(kKeyBlock * kTileWidth);
  Scorer scorer;

  for (int64_t t = 0; t < count; ++t) {
    tiles[t].place(g, Span{rows.begin + t * kTileWidth, rows.begin + (t + 1) * kTileWidth}.within(rows));
    tiles[t].gather(a.q, a.scale, natural, queries + t * tile_floats);
  }
  std::fill_n(+outputs, count * tile_floats, 0.f);
  std::fill_n(+peaks, count * kTileWidth, -kInfinity);
  std::fill_n(+sums, count * kTileWidth, 0.f);

  const Span reach = g.reach(rows);
  for (int64_t first = reach.begin; first < reach.end; first += kKeyBlock) {
    const Span block = Span{first, first + kKeyBlock}.within(reach);
    g.widen_keys(a.k, block, k);
    g.widen_keys(a.v, block, v);
    for (int64_t t = 0; t < count; ++t) {
      const QueryTile& tile = tiles[t];
      const Span keys = block.within(tile.reach);
      const int64_t skipped = (keys.begin - first) * padded;
      if (keys.empty() || !scorer.score(tile, keys, k + skipped, queries + t * tile_floats, scores)) continue;
      advance_softmax(scores, keys.size(), tile.width, peaks + t * kTileWidth, sums + t * kTileWidth,
                      factors);
      if (a.dropout) {
        tile.for_each(keys.size(), [&](int64_t key, int64_t lane, int64_t at) PF_LAMBDA {
          store(scores + at, load(scores + at) * tile.dropout(keys.begin + key, lane));
        });
      }
      multiply({v + skipped, 1, padded}, {scores, kTileWidth},
               {outputs + t * tile_floats, kTileWidth, true, factors}, a.head_dim, tile.width, keys.size());
    }
  }

  for (int64_t t = 0; t < count; ++t) {
    transpose(outputs + t * tile_floats, kTileWidth, padded, tiles[t].width, natural, padded);
    for (int64_t i = 0, lane = t * kTileWidth; i < tiles[t].rows.size(); ++i, ++lane) {
      g.finish(rows.begin + lane, natural + i * padded, {peaks[lane], sums[lane]});
    }
  }
}

inline void prefill(const std::vector<Group>& groups) {
  if (groups.empty()) return;
  const int threads = threads_for(groups);
  int64_t all_rows = 0;
  for (const Group& g : groups) all_rows += g.rows();
  // A task's queries and outputs take 512 KiB of cache, or less if threads would go idle.
  const int64_t fitting = 65536 / round_up(groups[0].args->head_dim, kLanes);
  const int64_t most = std::min<int64_t>(
      {fitting, 1024, threads == 1 ? all_rows : std::max<int64_t>(64, all_rows / (6 * threads))});

  struct Task {
    const Group* group;
    Span rows;
    int64_t scores;
  };
  std::vector<Task> tasks;
  for (const Group& g : groups) {
    const int64_t step = round_up(ceil_div(g.rows(), ceil_div(g.rows(), most)), kTileWidth);
    for (int64_t first = 0; first < g.rows(); first += step) {
      const Span rows{first, std::min(first + step, g.rows())};
      tasks.push_back({&g, rows, rows.size() * g.reach(rows).size()});
    }
  }
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const Task& x, const Task& y) { return x.scores > y.scores; });
  parallel_for(tasks.size(), threads, [&](int64_t i) { attend_rows(*tasks[i].group, tasks[i].rows); });
}

}  // namespace pf::cpu::PF_ISA
