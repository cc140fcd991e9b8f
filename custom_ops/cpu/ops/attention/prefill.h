// Flash attention. For each block of keys, with s its scores:
//   row_max' = max(row_max, max s);  p = exp(s - row_max');  r = exp(row_max - row_max')
//   sum' = r sum + sum p;            out' = r out + p V
// and at the end, out / sum.
#pragma once

#include <memory>

#include "cpu/ops/attention/tile.h"
#include "cpu/simd/subnormals.h"

namespace pf::cpu::PF_TARGET {

// Turns a block's scores into p in place, advances row_max and sums, and leaves r in `factors`.
inline void advance_softmax(float* scores, int64_t keys, int64_t width, float* row_max, float* sums,
                            float* factors) {
  for (int64_t lane = 0; lane < width; lane += kLanes) {
    float* const column = scores + lane;
    const Vec old_max = load(row_max + lane);
    Vec chains[4] = {old_max, old_max, old_max, old_max};
    int64_t key = 0;
    for (; key + 4 <= keys; key += 4) {
      PF_UNROLL for (int i = 0; i < 4; ++i) chains[i] =
          max(load(column + (key + i) * kTileQueries), chains[i]);
    }
    for (; key < keys; ++key) chains[0] = max(load(column + key * kTileQueries), chains[0]);
    const Vec new_max = max(max(chains[0], chains[1]), max(chains[2], chains[3]));
    const Vec shift = shift_for(new_max);
    Vec sum = {};
    for (key = 0; key < keys; ++key) {
      const Vec weight = exp_no_overflow(load(column + key * kTileQueries) - shift);
      store(column + key * kTileQueries, weight);
      sum += weight;
    }
    const Vec factor = rescaling(old_max, new_max);
    store(row_max + lane, new_max);
    store(sums + lane, load(sums + lane) * factor + sum);
    store(factors + lane, factor);
  }
}

// Each block of K and V is widened once and then meets every tile of `rows`.
inline void attend_rows(const Group& g, Span rows) {
  const AttentionArgs& a = *g.args;
  const FlushSubnormals flush;
  const int64_t padded = round_up(a.head_dim, kLanes), tile_floats = padded * kTileQueries;
  const int64_t count = ceil_div(rows.size(), kTileQueries);
  const std::unique_ptr<QueryTile[]> tiles(new QueryTile[count]);
  const Scratch queries(count * tile_floats), outputs(count * tile_floats), natural(tile_floats);
  const Scratch row_max(count * kTileQueries), sums(count * kTileQueries), factors(kTileQueries);
  const Scratch k(kKeyBlock * padded), v(kKeyBlock * padded), scores(kKeyBlock * kTileQueries);
  Scorer scorer;

  for (int64_t t = 0; t < count; ++t) {
    tiles[t].place(g, Span{rows.begin + t * kTileQueries, rows.begin + (t + 1) * kTileQueries}.within(rows));
    tiles[t].gather(a.q, a.scale, natural, queries + t * tile_floats);
  }
  std::fill_n(outputs.data(), count * tile_floats, 0.f);
  std::fill_n(row_max.data(), count * kTileQueries, -kInfinity);
  std::fill_n(sums.data(), count * kTileQueries, 0.f);

  const Span key_range = g.key_range(rows);
  for (int64_t first = key_range.begin; first < key_range.end; first += kKeyBlock) {
    const Span block = Span{first, first + kKeyBlock}.within(key_range);
    g.widen_keys(a.k, block, k);
    g.widen_keys(a.v, block, v);
    for (int64_t t = 0; t < count; ++t) {
      const QueryTile& tile = tiles[t];
      const Span keys = block.within(tile.key_range);
      const int64_t skipped = (keys.begin - first) * padded;
      if (keys.empty()) continue;
      if (!scorer.score(tile, keys, k + skipped, queries + t * tile_floats, scores)) continue;
      advance_softmax(scores, keys.size(), tile.width, row_max + t * kTileQueries, sums + t * kTileQueries,
                      factors);
      if (a.dropout) {
        tile.for_each(keys.size(), [&](int64_t key, int64_t lane, int64_t at) PF_LAMBDA {
          store(scores + at, load(scores + at) * tile.dropout(keys.begin + key, lane));
        });
      }
      const MatrixA v_transposed{v + skipped, 1, padded};
      const MatrixC out{outputs + t * tile_floats, kTileQueries, /*accumulate=*/true, factors};
      multiply(v_transposed, {scores, kTileQueries}, out, a.head_dim, tile.width, keys.size());
    }
  }

  for (int64_t t = 0; t < count; ++t) {
    transpose(outputs + t * tile_floats, kTileQueries, padded, tiles[t].width, natural, padded);
    for (int64_t i = 0; i < tiles[t].rows.size(); ++i) {
      const int64_t lane = t * kTileQueries + i;
      g.finish(rows.begin + lane, natural + i * padded, {row_max[lane], sums[lane]});
    }
  }
}

// A task's queries and outputs take 512 KiB of cache, or less if threads would go idle.
inline int64_t max_task_rows(const std::vector<Group>& groups, int threads) {
  int64_t all_rows = 0;
  for (const Group& g : groups) all_rows += g.rows();
  const int64_t fitting = 65536 / round_up(groups[0].args->head_dim, kLanes);
  const int64_t balanced = threads == 1 ? all_rows : std::max<int64_t>(64, all_rows / (6 * threads));
  return std::min<int64_t>({fitting, 1024, balanced});
}

inline void prefill(const std::vector<Group>& groups) {
  if (groups.empty()) return;
  const int threads = threads_for(groups);
  const int64_t max_rows = max_task_rows(groups, threads);

  struct Task {
    const Group* group;
    Span rows;
    int64_t scores;
  };
  std::vector<Task> tasks;
  for (const Group& g : groups) {
    const int64_t step = round_up(ceil_div(g.rows(), ceil_div(g.rows(), max_rows)), kTileQueries);
    for (int64_t first = 0; first < g.rows(); first += step) {
      const Span rows{first, std::min(first + step, g.rows())};
      tasks.push_back({&g, rows, rows.size() * g.key_range(rows).size()});
    }
  }
  // The longest tasks go first.
  std::stable_sort(tasks.begin(), tasks.end(),
                   [](const Task& x, const Task& y) { return x.scores > y.scores; });
  parallel_for(tasks.size(), threads, [&](int64_t i) { attend_rows(*tasks[i].group, tasks[i].rows); });
}

}  // namespace pf::cpu::PF_TARGET
