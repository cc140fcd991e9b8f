// Attention for a few rows against many keys, which is bound by reading K and V.
// Lanes are channels here, and threads split the keys; their shares merge by log-sum-exp.
#pragma once

#include "cpu/gemm/tile.h"
#include "cpu/ops/attention/group.h"
#include "cpu/simd/subnormals.h"

namespace pf::cpu::PF_TARGET {

constexpr int64_t kDecodeShare = 256;  // keys a task; fixed, so that the result ignores the thread count
constexpr int64_t kDecodeBlock = 32;   // keys that stay in the first-level cache while every row reads them

inline bool suits_decode(const Group& g) { return !g.args->dropout && (g.queries == 1 || g.rows() <= 8); }

// A block of K or V as floats: where it lies if it can be read there in whole vectors, else widened.
inline MatrixB key_block(const Group& g, const Heads& x, Span keys, float* scratch) {
  const int64_t head_dim = g.args->head_dim;
  if (x.base.dtype == DType::kFloat32 && head_dim % kLanes == 0 && keys.size() % kLanes == 0) {
    return {static_cast<const float*>(g.key_row(x, keys.begin).data), x.token_stride};
  }
  const int64_t padded = round_up(head_dim, kLanes);
  g.widen_keys(x, keys, scratch);
  std::fill(scratch + keys.size() * padded, scratch + round_up(keys.size(), kLanes) * padded, 0.f);
  return {scratch, padded};
}

// Asks for the `part`-th of `parts` shares of a block, so that it arrives during the arithmetic on another.
inline void prefetch_keys(const Group& g, const Heads& x, Span keys, int64_t part, int64_t parts) {
  const int64_t bytes = g.args->head_dim * size_of(x.base.dtype);
  const int64_t step = ceil_div(kDecodeBlock, parts);
  const int64_t begin = keys.begin + part * step, end = std::min(keys.end, begin + step);
  for (int64_t key = begin; key < end; ++key) {
    const char* row = static_cast<const char*>(g.key_row(x, key).data);
    for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(row + byte, 0, 2);
  }
}

// One query's products with kLanes keys.
PF_INLINE Vec dot_each(const float* query, const float* k, int64_t stride, int64_t head_dim) {
  Vec sums[kLanes] = {};
  for (int64_t i = 0; i < head_dim; i += kLanes) {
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
    mask_scores(bias, keys.size(), scores);
  }
  const Span key_range = g.key_range(row);
  const int64_t begin = std::clamp<int64_t>(key_range.begin - keys.begin, 0, keys.size());
  const int64_t end = std::clamp<int64_t>(key_range.end - keys.begin, 0, keys.size());
  std::fill(scores, scores + begin, -kInfinity);
  std::fill(scores + end, scores + keys.size(), -kInfinity);
}

// Leaves each row's values, weighted by exp(score - row_max), in weighted[row][padded head_dim].
inline void attend_share(const Group& g, Span keys, float* weighted, SoftmaxState* states) {
  const AttentionArgs& a = *g.args;
  const FlushSubnormals flush;
  const int64_t rows = g.rows(), padded = round_up(a.head_dim, kLanes);
  const Scratch queries(rows * padded), scores(rows * kDecodeShare), widened(kDecodeBlock * padded);
  for (int64_t row = 0; row < rows; ++row)
    widen(g.query_row(a.q, row), a.head_dim, queries + row * padded, a.scale);

  for (int64_t first = keys.begin; first < keys.end; first += kDecodeBlock) {
    const Span block = Span{first, first + kDecodeBlock}.within(keys);
    const MatrixB k = key_block(g, a.k, block, widened);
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
    states[row] = exponentiate(scores + row * kDecodeShare, keys.size());
  }
  for (int64_t first = keys.begin; first < keys.end; first += kDecodeBlock) {
    const Span block = Span{first, first + kDecodeBlock}.within(keys);
    const MatrixA p{scores + (first - keys.begin), kDecodeShare, 1};
    const MatrixB v = key_block(g, a.v, block, widened);
    multiply(p, v, {weighted, padded, /*accumulate=*/first > keys.begin}, rows, padded, block.size());
  }
}

// One task: a group against some of its keys.
struct DecodeShare {
  const Group* group;
  Span keys;
  int64_t slot;  // of its first row among the partial results
};

// Merges one row's partial results from the shares [begin, end) into `merged`, and returns their state.
inline SoftmaxState merge_shares(const DecodeShare* begin, const DecodeShare* end, int64_t row,
                                 const float* weighted, const SoftmaxState* states, int64_t padded,
                                 float* merged) {
  SoftmaxState total;
  for (const DecodeShare* share = begin; share != end; ++share) {
    total.row_max = std::max(total.row_max, states[share->slot + row].row_max);
  }
  std::fill_n(merged, padded, 0.f);
  for (const DecodeShare* share = begin; share != end; ++share) {
    const int64_t slot = share->slot + row;
    const float factor = rescaling(states[slot].row_max, total.row_max);
    total.sum += factor * states[slot].sum;
    for (int64_t i = 0; i < padded; i += kLanes) {
      store(merged + i, load(merged + i) + factor * load(weighted + slot * padded + i));
    }
  }
  return total;
}

inline void decode(const std::vector<Group>& groups) {
  if (groups.empty()) return;
  std::vector<DecodeShare> shares;
  int64_t slots = 0;
  for (const Group& g : groups) {
    const Span key_range = g.key_range(Span{0, g.rows()});
    for (int64_t first = key_range.begin; first < key_range.end; first += kDecodeShare) {
      shares.push_back({&g, Span{first, first + kDecodeShare}.within(key_range), slots});
      slots += g.rows();
    }
  }

  const int64_t padded = round_up(groups[0].args->head_dim, kLanes);
  const Scratch weighted(slots * padded), merged(padded);
  std::vector<SoftmaxState> states(slots);
  parallel_for(shares.size(), threads_for(groups), [&](int64_t i) {
    const DecodeShare& share = shares[i];
    attend_share(*share.group, share.keys, weighted + share.slot * padded, &states[share.slot]);
  });

  const DecodeShare* begin = shares.data();
  for (const Group& g : groups) {
    const DecodeShare* end = begin;
    while (end != shares.data() + shares.size() && end->group == &g) ++end;
    for (int64_t row = 0; row < g.rows(); ++row) {
      const SoftmaxState total = merge_shares(begin, end, row, weighted, states.data(), padded, merged);
      g.finish(row, merged, total);
    }
    begin = end;
  }
}

}  // namespace pf::cpu::PF_TARGET
