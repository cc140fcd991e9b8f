// Flash attention. For each block of keys, with s its scores:
//   row_max' = max(row_max, max s);  p = exp(s - row_max');  r = exp(row_max - row_max')
//   sum' = r sum + sum p;            out' = r out + p V
// and at the end, out / sum.
#pragma once

#include <memory>

#include "cpu/ops/attention/products.h"
#include "cpu/runtime/units.h"
#include "cpu/simd/subnormals.h"

namespace pf::cpu::PF_TARGET {

// The larger of `floor` and each query's scores, in four chains to hide the latency.
PF_INLINE Vec column_max(const float* column, int64_t keys, Vec floor) {
  Vec chains[4] = {floor, floor, floor, floor};
  int64_t key = 0;
  for (; key + 4 <= keys; key += 4) {
    PF_UNROLL for (int i = 0; i < 4; ++i) chains[i] = max(load(column + (key + i) * kTileQueries), chains[i]);
  }
  for (; key < keys; ++key) chains[0] = max(load(column + key * kTileQueries), chains[0]);
  return max(max(chains[0], chains[1]), max(chains[2], chains[3]));
}

// Turns a block's scores into p, advances row_max and sums, and leaves r in `factors`.
template <class Values>
void advance_softmax(const Values& values, float* scores, int64_t skipped, int64_t keys, int64_t width,
                     float* row_max, float* sums, float* factors) {
  for (int64_t lane = 0; lane < width; lane += kLanes) {
    const Vec old_max = load(row_max + lane), highest = column_max(scores + lane, keys, old_max);
    const Vec new_max = highest - old_max > Values::kHeadroom ? highest : old_max;
    const Vec sum = values.exponentiate(scores, lane, skipped, keys, shift_for(new_max));
    const Vec factor = rescaling(old_max, new_max);
    store(row_max + lane, new_max);
    store(sums + lane, load(sums + lane) * factor + sum);
    store(factors + lane, factor);
  }
}

// `unit` is the matrix unit that Scores and Values use, if any.
template <class Scores, class Values>
void attend_rows(const Group& g, Span rows, const Unit* unit) {
  const AttentionArgs& a = *g.args;
  const FlushSubnormals flush;
  const int64_t padded = round_up(a.head_dim, kLanes), tile_floats = padded * kTileQueries;
  const int64_t count = ceil_div(rows.size(), kTileQueries);
  const std::unique_ptr<QueryTile[]> tiles(new QueryTile[count]);
  const Scratch outputs(count * tile_floats), natural(tile_floats), scores(kKeyBlock * kTileQueries);
  const Scratch row_max(count * kTileQueries), sums(count * kTileQueries), factors(kTileQueries);
  Scores qk(g, count, unit);
  Values pv(g, unit);
  Scorer scorer;

  for (int64_t t = 0; t < count; ++t) {
    tiles[t].place(g, Span{rows.begin + t * kTileQueries, rows.begin + (t + 1) * kTileQueries}.within(rows));
    tiles[t].gather(a.q, a.scale, natural, outputs);
    qk.take_queries(t, tiles[t], outputs);
  }
  std::fill_n(outputs.data(), count * tile_floats, 0.f);
  std::fill_n(row_max.data(), count * kTileQueries, -kInfinity);
  std::fill_n(sums.data(), count * kTileQueries, 0.f);

  const Span key_range = g.key_range(rows);
  for (int64_t first = key_range.begin; first < key_range.end; first += kKeyBlock) {
    const Span block = Span{first, first + kKeyBlock}.within(key_range);
    stop_if_interrupted();
    qk.take_keys(block);
    pv.take_values(block);
    for (int64_t t = 0; t < count; ++t) {
      const QueryTile& tile = tiles[t];
      const Span keys = block.within(tile.key_range);
      const int64_t skipped = keys.begin - first;
      if (keys.empty() || !scorer.sees_any(tile, keys)) continue;
      qk.multiply(t, tile, skipped, keys.size(), scores);
      scorer.cap_and_mask(tile, keys, scores);
      advance_softmax(pv, scores, skipped, keys.size(), tile.width, row_max + t * kTileQueries,
                      sums + t * kTileQueries, factors);
      if (a.dropout) {
        tile.for_each(keys.size(), [&](int64_t key, int64_t lane, int64_t at) PF_LAMBDA {
          store(scores + at, load(scores + at) * tile.dropout(keys.begin + key, lane));
        });
      }
      pv.multiply(tile, skipped, keys.size(), scores, factors, outputs + t * tile_floats);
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

struct Arithmetic {
  void (*attend_rows)(const Group&, Span, const Unit*);
  const Unit* unit;
};

// With an int8 unit and none for bfloat16, only the scores are narrow: the weights need more than 8 bits.
inline Arithmetic arithmetic_for(const AttentionArgs& a) {
  const bool narrow = a.compute != Compute::kFloat32 && !a.dropout;
  if (const Unit* unit = narrow ? unit_for(DType::kBFloat16) : nullptr)
    return {attend_rows<BFloat16Scores, BFloat16Values>, unit};
  const bool int8 = narrow && a.compute == Compute::kInt8 && a.head_dim <= kGroup;
  if (const Unit* unit = int8 ? unit_for(DType::kInt8) : nullptr)
    return {unit->multiply_int16 ? attend_rows<Int16Scores, Float32Values>
                                 : attend_rows<Int8Scores, Float32Values>,
            unit};
  return {attend_rows<Float32Scores, Float32Values>, nullptr};
}

// A task's queries and outputs take 512 KiB of cache, or less if threads would go idle.
inline int64_t max_task_rows(const std::vector<Group>& groups, int threads) {
  // Under a window, a task's first row sets where its blocks of keys start. A paged row's bits may not depend
  // on its batch, so there the cut is fixed.
  if (groups[0].pages && groups[0].args->left < kUnlimited) return 192;
  int64_t all_rows = 0;
  for (const Group& g : groups) all_rows += g.rows();
  const int64_t fitting = 65536 / round_up(groups[0].args->head_dim, kLanes);
  const int64_t balanced = threads == 1 ? all_rows : std::max<int64_t>(64, all_rows / (6 * threads));
  return std::min<int64_t>({fitting, groups[0].pages ? 192 : 1024, balanced});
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
  const Arithmetic arithmetic = arithmetic_for(*groups[0].args);
  parallel_for(tasks.size(), threads,
               [&](int64_t i) { arithmetic.attend_rows(*tasks[i].group, tasks[i].rows, arithmetic.unit); });
}

}  // namespace pf::cpu::PF_TARGET
