// Attention for a few rows against many keys, which is bound by reading K and V.
// Lanes are channels here, and threads split the keys; their shares merge by log-sum-exp.
#pragma once

#include "cpu/attention_group.h"
#include "cpu/gemm.h"

namespace pf::cpu::PF_ISA {

constexpr int64_t kDecodeShare = 256;  // keys a task; fixed, so that the result ignores the thread count
constexpr int64_t kDecodeBlock = 32;   // keys that stay in the first-level cache while every row reads them

inline bool suits_decode(const Group& g) { return !g.args->dropout && (g.queries == 1 || g.rows() <= 8); }

// A block of K or V as floats: where it lies if it can be read there in whole vectors, else widened.
inline Right key_block(const Group& g, const Heads& x, Span keys, float* scratch) {
  const int64_t size = g.args->head_dim;
  if (x.base.dtype == DType::kFloat32 && size % kLanes == 0 && keys.size() % kLanes == 0) {
    return {static_cast<const float*>(g.key_row(x, keys.begin).data), x.token_stride};
  }
  const int64_t padded = round_up(size, kLanes);
  g.widen_keys(x, keys, scratch);
  std::fill(scratch + keys.size() * padded, scratch + round_up(keys.size(), kLanes) * padded, 0.f);
  return {scratch, padded};
}

// Asks for the `part`-th of `parts` shares of a block, so that it arrives during the arithmetic on another.
inline void prefetch_keys(const Group& g, const Heads& x, Span keys, int64_t part, int64_t parts) {
  const int64_t bytes = g.args->head_dim * size_of(x.base.dtype), step = ceil_div(kDecodeBlock, parts);
  for (int64_t key = keys.begin + part * step; key < std::min(keys.end, keys.begin + (part + 1) * step);
       ++key) {
    const char* row = static_cast<const char*>(g.key_row(x, key).data);
    for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte, 0, 2);
  }
}

// One query's products with kLanes keys.
PF_INLINE Vec dot_each(const float* query, const float* k, int64_t stride, int64_t size) {
  Vec sums[kLanes] = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec channels = load(query + i);
    PF_UNROLL for (int key = 0; key < kLanes; ++key) sums[key] += channels * load(k + key * stride + i);
  }
  return sum_each(sums);
}

inline void cap_and_mask(const Group& g, int64_t row, Span keys, float* scores) {
  const AttentionArgs& a = *g.args;
  if (a.softcap) {
    for (int64_t i = 0; i < keys.size(); i += kLanes)
      store(scores + i, tanh(load(scores + i) / a.softcap) * a.softcap);
  }
  if (a.mask.rows.base) {
    float bias[kDecodeShare];
    load_mask(g.query_row(a.mask.rows, row) + keys.begin * a.mask.key_stride, a.mask.key_stride, keys.size(),
              bias);
    for (int64_t i = 0; i < keys.size(); i += kLanes)
      store(scores + i, masked(load(scores + i), load(bias + i)));
  }
  const Span reach = g.reach(row);
  std::fill(scores, scores + std::clamp<int64_t>(reach.begin - keys.begin, 0, keys.size()), -kInfinity);
  std::fill(scores + std::clamp<int64_t>(reach.end - keys.begin, 0, keys.size()), scores + keys.size(),
            -kInfinity);
}

// Leaves each row's values, weighted by exp(score - peak), in weighted[row][padded head size].
inline void attend_share(const Group& g, Span keys, float* weighted, Normaliser* normalisers) {
  const AttentionArgs& a = *g.args;
  const FlushSubnormals flush;
  const int64_t rows = g.rows(), padded = round_up(a.head_dim, kLanes);
  const Scratch queries(rows * padded), scores(rows * kDecodeShare), widened(kDecodeBlock * padded);
  const auto block_at = [&](int64_t first) { return Span{first, first + kDecodeBlock}.within(keys); };
  for (int64_t row = 0; row < rows; ++row)
    widen(g.query_row(a.q, row), a.head_dim, queries + row * padded, a.scale);

  for (int64_t first = keys.begin; first < keys.end; first += kDecodeBlock) {
    const Span block = block_at(first);
    const Right k = key_block(g, a.k, block, widened);
    for (int64_t row = 0; row < rows; ++row) {
      prefetch_keys(g, a.v, block, row, rows);
      for (int64_t i = 0; i < block.size(); i += kLanes) {
        store(scores + row * kDecodeShare + (first - keys.begin) + i,
              dot_each(queries + row * padded, k.data + i * k.stride, k.stride, padded));
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    cap_and_mask(g, row, keys, scores + row * kDecodeShare);
    normalisers[row] = exponentiate(scores + row * kDecodeShare, keys.size());
  }
  for (int64_t first = keys.begin; first < keys.end; first += kDecodeBlock) {
    const Span block = block_at(first);
    multiply({scores + (first - keys.begin), kDecodeShare, 1}, key_block(g, a.v, block, widened),
             {weighted, padded, first > keys.begin}, rows, padded, block.size());
  }
}

inline void decode(const std::vector<Group>& groups) {
  if (groups.empty()) return;
  struct Share {
    const Group* group;
    Span keys;
    int64_t slot;  // of its first row among the partial results
  };
  std::vector<Share> shares;
  int64_t slots = 0;
  for (const Group& g : groups) {
    const Span reach = g.reach(Span{0, g.rows()});
    for (int64_t first = reach.begin; first < reach.end; first += kDecodeShare, slots += g.rows()) {
      shares.push_back({&g, Span{first, first + kDecodeShare}.within(reach), slots});
    }
  }
  const int64_t padded = round_up(groups[0].args->head_dim, kLanes);
  const Scratch weighted(slots * padded), merged(padded);
  std::vector<Normaliser> normalisers(slots);
  parallel_for(shares.size(), threads_for(groups), [&](int64_t i) {
    attend_share(*shares[i].group, shares[i].keys, weighted + shares[i].slot * padded,
                 &normalisers[shares[i].slot]);
  });

  auto begin = shares.begin();
  for (const Group& g : groups) {
    const auto end = std::find_if(begin, shares.end(), [&](const Share& share) { return share.group != &g; });
    for (int64_t row = 0; row < g.rows(); ++row) {
      Normaliser total;
      for (auto share = begin; share != end; ++share)
        total.peak = std::max(total.peak, normalisers[share->slot + row].peak);
      std::fill_n(+merged, padded, 0.f);
      for (auto share = begin; share != end; ++share) {
        const int64_t slot = share->slot + row;
        const float factor = rescaling(normalisers[slot].peak, total.peak);
        total.sum += factor * normalisers[slot].sum;
        for (int64_t i = 0; i < padded; i += kLanes)
          store(merged + i, load(merged + i) + factor * load(weighted + slot * padded + i));
      }
      g.finish(row, merged, total);
    }
    begin = end;
  }
}

}  // namespace pf::cpu::PF_ISA
