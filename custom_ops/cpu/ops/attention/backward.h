// Attention's backward pass. Probabilities p are recomputed from the saved statistics; then
//   dV = p^T dO     ds = p (dO V^T - delta)     dQ = ds K scale     dK = ds^T Q scale
// with delta = rowsum(dO O) - d(lse).
#pragma once

#include "cpu/ops/attention/tile.h"
#include "cpu/simd/subnormals.h"

namespace pf::cpu::PF_TARGET {

// Rows handled together. They are the K of the products that add into dK and dV.
constexpr int64_t kGradRows = 64;
constexpr int64_t kGradTiles = kGradRows / kTileQueries;

// Adds runs of a group's rows into float32 sums for dK and dV, and writes their dQ.
class GradientWorker {
 public:
  GradientWorker(const AttentionGradArgs& grad, const Group& g, float* k_sums, float* v_sums)
      : grad_(grad), a_(grad.forward), g_(g), k_sums_(k_sums), v_sums_(v_sums) {
    g.widen_keys(a_.k, {0, g.keys}, k_);
    g.widen_keys(a_.v, {0, g.keys}, v_);
    std::fill_n(k_sums, g.keys * padded_, 0.f);
    std::fill_n(v_sums, g.keys * padded_, 0.f);
  }

  void add(Span rows) {
    const int64_t count = ceil_div(rows.size(), kTileQueries);
    load_rows(rows, count);
    const Span key_range = g_.key_range(rows);
    for (int64_t first = key_range.begin; first < key_range.end; first += kKeyBlock) {
      stop_if_interrupted();
      const Span keys = Span{first, first + kKeyBlock}.within(key_range);
      bool visible = false;
      for (int64_t t = 0; t < count; ++t) visible |= differentiate_tile(t, keys);
      if (!visible) continue;
      // dV += p^T dO
      multiply({weights_, kGradRows, 1}, {out_grads_, padded_}, {v_sums_ + first * padded_, padded_, true},
               keys.size(), padded_, rows.size());
      // dK += ds^T Q
      multiply({score_grads_, kGradRows, 1}, {queries_, padded_}, {k_sums_ + first * padded_, padded_, true},
               keys.size(), padded_, rows.size());
    }
    for (int64_t t = 0; t < count; ++t) {
      transpose(q_sums_ + t * tile_floats_, kTileQueries, padded_, tiles_[t].width,
                queries_ + t * tile_floats_, padded_);
    }
    for (int64_t i = 0; i < rows.size(); ++i)
      narrow(queries_ + i * padded_, a_.head_dim, g_.query_row(grad_.q_grad, rows.begin + i), a_.scale);
  }

 private:
  void load_rows(Span rows, int64_t count) {
    for (int64_t t = 0; t < count; ++t) {
      tiles_[t].place(g_,
                      Span{rows.begin + t * kTileQueries, rows.begin + (t + 1) * kTileQueries}.within(rows));
      tiles_[t].gather(grad_.out_grad, 1, out_grads_ + t * tile_floats_, out_grads_t_ + t * tile_floats_);
      sum_deltas(t);
      tiles_[t].gather(a_.q, a_.scale, queries_ + t * tile_floats_, queries_t_ + t * tile_floats_);
    }
    std::fill_n(q_sums_.data(), count * tile_floats_, 0.f);
    for (int64_t i = 0; i < rows.size(); ++i) {
      const int64_t number = g_.number_of(rows.begin + i);
      row_max_[i] = a_.stats[2 * number];
      inverse_sums_[i] = a_.stats[2 * number + 1];
      if (grad_.lse_grad) deltas_[i] -= grad_.lse_grad[number];
    }
  }

  // rowsum(dO O), added in the order of dO V^T: where one key takes all the weight, they cancel exactly.
  // O borrows the place of tile t's queries.
  void sum_deltas(int64_t t) {
    float* const outs = queries_t_ + t * tile_floats_;
    const float* const out_grads = out_grads_t_ + t * tile_floats_;
    tiles_[t].gather(a_.out, 1, queries_ + t * tile_floats_, outs);
    for (int64_t lane = 0; lane < tiles_[t].width; lane += kLanes) {
      Vec delta = {};
      for (int64_t at = lane; at < a_.head_dim * kTileQueries; at += kTileQueries)
        delta += load(outs + at) * load(out_grads + at);
      store(deltas_ + t * kTileQueries + lane, delta);
    }
  }

  // Fills tile t's columns of p and ds, [key][kGradRows], and adds to its dQ. False if it sees no key.
  bool differentiate_tile(int64_t t, Span keys) {
    const QueryTile& tile = tiles_[t];
    const float* const k = k_ + keys.begin * padded_;
    const float* const scores = scores_;
    const float* const cap_slopes = cap_slopes_;
    float* const weights = weights_ + t * kTileQueries;
    float* const score_grads = score_grads_ + t * kTileQueries;
    if (keys.within(tile.key_range).empty() || !scorer_.sees_any(tile, keys)) {
      tile.for_each(keys.size(), [&](int64_t key, int64_t lane, int64_t) PF_LAMBDA {
        store(weights + key * kGradRows + lane, Vec{});
        store(score_grads + key * kGradRows + lane, Vec{});
      });
      return false;
    }
    multiply({k, padded_, 1}, {queries_t_ + t * tile_floats_, kTileQueries}, {scores_, kTileQueries},
             keys.size(), tile.width, a_.head_dim);
    scorer_.cap_and_mask(tile, keys, scores_, cap_slopes_);
    // dO V^T
    multiply({v_ + keys.begin * padded_, padded_, 1}, {out_grads_t_ + t * tile_floats_, kTileQueries},
             {score_grads, kGradRows}, keys.size(), tile.width, a_.head_dim);
    const bool drops = a_.dropout, capped = a_.softcap;
    for (int64_t lane = 0; lane < tile.width; lane += kLanes) {
      const int64_t row = t * kTileQueries + lane;
      const Vec shift = shift_for(load(row_max_ + row));
      const Vec inverse_sum = load(inverse_sums_ + row);
      const Vec delta = load(deltas_ + row);
      for (int64_t key = 0; key < keys.size(); ++key) {
        const int64_t from = key * kTileQueries + lane, to = key * kGradRows + lane;
        // The decode path sums in another order, so a score may lie just above its saved row_max.
        const Vec p = exp_no_overflow(min(Vec{}, load(scores + from) - shift)) * inverse_sum;
        const Vec kept = drops ? tile.dropout(keys.begin + key, lane) : splat(1);
        const Vec score_grad = p * (load(score_grads + to) * kept - delta);
        store(weights + to, p * kept);
        store(score_grads + to, capped ? score_grad * load(cap_slopes + from) : score_grad);
      }
    }
    // dQ += ds K
    multiply({k, 1, padded_}, {score_grads, kGradRows}, {q_sums_ + t * tile_floats_, kTileQueries, true},
             a_.head_dim, tile.width, keys.size());
    return true;
  }

  const AttentionGradArgs& grad_;
  const AttentionArgs& a_;
  const Group& g_;
  float *const k_sums_, *const v_sums_;
  const int64_t padded_ = round_up(a_.head_dim, kLanes), tile_floats_ = padded_ * kTileQueries;
  const Scratch k_{g_.keys * padded_}, v_{g_.keys * padded_};
  // [row][channel], then the same as [tile][channel][row]
  const Scratch queries_{kGradRows * padded_}, out_grads_{kGradRows * padded_};
  const Scratch queries_t_{kGradRows * padded_}, out_grads_t_{kGradRows * padded_},
      q_sums_{kGradRows * padded_};
  const Scratch scores_{kKeyBlock * kTileQueries}, cap_slopes_{kKeyBlock * kTileQueries};
  const Scratch weights_{kKeyBlock * kGradRows}, score_grads_{kKeyBlock * kGradRows};
  Scorer scorer_;
  QueryTile tiles_[kGradTiles];
  float row_max_[kGradRows] = {}, inverse_sums_[kGradRows] = {}, deltas_[kGradRows] = {};
};

// With too few groups to keep every thread busy, each is dealt out in shares with sums of their own,
// which are then added in order.
inline int64_t shares_per_group(int64_t groups, int threads) {
  int64_t shares = 1;
  for (; shares < threads; ++shares) {
    const int64_t tasks = groups * shares;
    if (round_up(tasks, threads) * 10 <= tasks * 11) break;  // at most a tenth more than an even split
  }
  return shares;
}

// A share's sums are [dK, dV][key][padded head_dim].
inline int64_t share_floats(const Group& g) { return 2 * g.keys * round_up(g.args->head_dim, kLanes); }

// Takes every `shares`-th run of the group's rows, from run `share` on.
inline void differentiate_share(const AttentionGradArgs& grad, const Group& g, int64_t share, int64_t shares,
                                float* sums) {
  const FlushSubnormals flush;
  GradientWorker worker(grad, g, sums, sums + share_floats(g) / 2);
  for (int64_t first = share * kGradRows; first < g.rows(); first += shares * kGradRows) {
    worker.add({first, std::min(first + kGradRows, g.rows())});
  }
}

// Adds up a group's shares, which lie end to end, and writes dK and dV.
inline void write_key_grads(const AttentionGradArgs& grad, const Group& g, int64_t shares, float* sums) {
  const int64_t head_dim = g.args->head_dim, padded = round_up(head_dim, kLanes), size = share_floats(g);
  for (int64_t share = 1; share < shares; ++share) accumulate(sums + share * size, size, sums);
  for (int64_t key = 0; key < g.keys; ++key) {
    narrow(sums + key * padded, head_dim, g.key_row(grad.k_grad, key));
    narrow(sums + (g.keys + key) * padded, head_dim, g.key_row(grad.v_grad, key));
  }
}

inline void differentiate_groups(const AttentionGradArgs& grad, std::vector<Group> groups) {
  // The longest tasks go first.
  std::stable_sort(groups.begin(), groups.end(),
                   [](const Group& x, const Group& y) { return x.rows() * x.keys > y.rows() * y.keys; });
  const int threads = threads_for(groups);
  const int64_t count = groups.size(), shares = shares_per_group(count, threads);

  if (shares == 1) {
    parallel_for(count, threads, [&](int64_t i) {
      const Scratch sums(share_floats(groups[i]));
      differentiate_share(grad, groups[i], 0, 1, sums);
      write_key_grads(grad, groups[i], 1, sums);
    });
    return;
  }

  std::vector<int64_t> starts{0};
  for (const Group& g : groups) starts.push_back(starts.back() + shares * share_floats(g));
  const Scratch sums(starts.back());
  parallel_for(count * shares, threads, [&](int64_t task) {
    const int64_t i = task / shares, share = task % shares;
    differentiate_share(grad, groups[i], share, shares, sums + starts[i] + share * share_floats(groups[i]));
  });
  parallel_for(count, threads,
               [&](int64_t i) { write_key_grads(grad, groups[i], shares, sums + starts[i]); });
}

}  // namespace pf::cpu::PF_TARGET
