// Attention for a few rows against many keys, which is bound by reading K and V.
// Lanes are channels here, and threads split the keys; their shares merge by log-sum-exp.
#pragma once

#include "cpu/ops/attention/decode_products.h"
#include "cpu/simd/subnormals.h"

namespace pf::cpu::PF_TARGET {

inline bool suits_decode(const Group& g) { return !g.args->dropout && (g.queries == 1 || g.rows() <= 8); }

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
template <class T>
void attend_rows_at(const Group& g, Span keys, const KeyRows<T>& key_rows, float* weighted,
                    SoftmaxState* states) {
  const AttentionArgs& a = *g.args;
  const FlushSubnormals flush;
  const int64_t rows = g.rows(), padded = round_up(a.head_dim, kLanes);
  for (int64_t key = 0; key < kDecodeBlock; ++key) prefetch_channels(key_rows.k()[key], padded);
  const Scratch queries(rows * padded), scores(rows * kDecodeShare);
  for (int64_t row = 0; row < rows; ++row)
    widen(g.query_row(a.q, row), a.head_dim, queries + row * padded, a.scale);

  score_keys(queries, rows, key_rows, padded, scores);
  for (int64_t row = 0; row < rows; ++row) {
    cap_and_mask(g, row, keys, scores + row * kDecodeShare);
    states[row] = exponentiate(scores + row * kDecodeShare, keys.size());
  }
  weigh_values(scores, rows, key_rows, padded, weighted);
}

template <class T>
KeyRows<T> rows_in_place(Tag<Row<T>>, const Group& g, Span keys) {
  return {*g.args, keys.size(), [&](const Heads& x, const T** to) {
            for (int64_t key = keys.begin; key < keys.end;) {
              const T* row = static_cast<const T*>(g.key_row(x, key).data);
              const int64_t end = std::min(keys.end, key + g.run_from(key));
              for (; key < end; ++key, row += x.token_stride) *to++ = row;
            }
          }};
}

// Heads that are no whole vectors are widened into `scratch`, which has room for K and V.
inline KeyRows<float> widened_rows(const Group& g, Span keys, float* scratch) {
  const int64_t padded = round_up(g.args->head_dim, kLanes);
  return {*g.args, keys.size(), [&](const Heads& x, const float** to) {
            g.widen_keys(x, keys, scratch);
            for (int64_t key = keys.begin; key < keys.end; ++key, scratch += padded) *to++ = scratch;
          }};
}

inline void attend_share(const Group& g, Span keys, float* weighted, SoftmaxState* states) {
  const AttentionArgs& a = *g.args;
  if (a.head_dim % kLanes == 0) {
    return with_row_type(a.k.base.dtype, [&](auto type) {
      attend_rows_at(g, keys, rows_in_place(type, g, keys), weighted, states);
    });
  }
  const Scratch widened(2 * keys.size() * round_up(a.head_dim, kLanes));
  attend_rows_at(g, keys, widened_rows(g, keys, widened), weighted, states);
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
