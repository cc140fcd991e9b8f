// Attention for a few rows against many keys, which is bound by reading K and V.
// Lanes are channels here, and threads split the keys; their shares merge by log-sum-exp.
#pragma once

#include <utility>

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

// A group against some of its keys.
struct DecodeShare {
  const Group* group;
  Span keys;
  int64_t slot = 0;             // of its first row among the partial results
  DecodeShare* next = nullptr;  // another that reads the very same keys, and has the slots after these
  int64_t task_rows = 0;        // of it and those that follow it; 0 if it follows one itself

  // Calls body(group, its row, the row's number in the task).
  template <class Body>
  void for_each_row(Body body) const {
    int64_t number = 0;
    for (const DecodeShare* share = this; share; share = share->next) {
      for (int64_t row = 0; row < share->group->rows(); ++row) body(*share->group, row, number++);
    }
  }
};

// Leaves each row's values, weighted by exp(score - row_max), in weighted[row][padded head_dim]. A row's bits
// do not depend on the other rows.
template <class T>
void attend_rows_at(const DecodeShare& task, const KeyRows<T>& key_rows, float* weighted,
                    SoftmaxState* states) {
  const AttentionArgs& a = *task.group->args;
  const FlushSubnormals flush;
  const int64_t rows = task.task_rows, padded = round_up(a.head_dim, kLanes);
  for (int64_t key = 0; key < kDecodeBlock; ++key) prefetch_channels(key_rows.k()[key], padded);
  const Scratch queries(rows * padded), scores(rows * kDecodeShare);
  task.for_each_row([&](const Group& g, int64_t row, int64_t i) {
    widen(g.query_row(a.q, row), a.head_dim, queries + i * padded, a.scale);
  });

  score_keys(queries, rows, key_rows, padded, scores);
  task.for_each_row([&](const Group& g, int64_t row, int64_t i) {
    cap_and_mask(g, row, task.keys, scores + i * kDecodeShare);
    states[i] = exponentiate(scores + i * kDecodeShare, task.keys.size());
  });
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

inline void attend_share(const DecodeShare& task, float* weighted, SoftmaxState* states) {
  const Group& g = *task.group;
  const AttentionArgs& a = *g.args;
  if (a.head_dim % kLanes == 0) {
    return with_row_type(a.k.base.dtype, [&](auto type) {
      attend_rows_at(task, rows_in_place(type, g, task.keys), weighted, states);
    });
  }
  const Scratch widened(2 * task.keys.size() * round_up(a.head_dim, kLanes));
  attend_rows_at(task, widened_rows(g, task.keys, widened), weighted, states);
}

inline bool read_the_same_keys(const DecodeShare& x, const DecodeShare& y) {
  const Group &g = *x.group, &h = *y.group;
  if (g.kv_head != h.kv_head || x.keys.begin != y.keys.begin || x.keys.end != y.keys.end) return false;
  const int64_t page_size = g.args->paging.page_size;
  for (int64_t page = x.keys.begin / page_size; page * page_size < x.keys.end; ++page) {
    if (g.pages.index_at(page) != h.pages.index_at(page)) return false;
  }
  return true;
}

// Neighbouring sequences on the same pages, as the guesses of speculative decoding are, share a task, which
// reads and widens the keys once. `firsts` has each group's first share. Returns the tasks' first shares.
inline std::vector<DecodeShare*> join_into_tasks(std::vector<DecodeShare>& shares,
                                                 const std::vector<int64_t>& firsts, int64_t kv_heads) {
  constexpr int64_t kMaxRows = 48;  // whose scores stay near the first-level cache
  const int64_t groups = firsts.size() - 1;
  for (int64_t group = groups - 1; group >= 0; --group) {
    const int64_t neighbour = group + kv_heads;
    for (int64_t i = firsts[group]; i < firsts[group + 1]; ++i) {
      DecodeShare& share = shares[i];
      share.task_rows = share.group->rows();
      if (!share.group->pages || neighbour >= groups) continue;
      const int64_t other = firsts[neighbour] + i - firsts[group];
      if (other < firsts[neighbour + 1] && share.task_rows + shares[other].task_rows <= kMaxRows &&
          read_the_same_keys(share, shares[other])) {
        share.next = &shares[other];
        share.task_rows += std::exchange(share.next->task_rows, 0);
      }
    }
  }
  std::vector<DecodeShare*> tasks;
  for (DecodeShare& share : shares) {
    if (share.task_rows) tasks.push_back(&share);
  }
  return tasks;
}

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
  std::vector<int64_t> firsts = {0};
  for (const Group& g : groups) {
    const Span key_range = g.key_range(Span{0, g.rows()});
    for (int64_t first = key_range.begin; first < key_range.end; first += kDecodeShare)
      shares.push_back({&g, Span{first, first + kDecodeShare}.within(key_range)});
    firsts.push_back(shares.size());
  }
  const std::vector<DecodeShare*> tasks = join_into_tasks(shares, firsts, groups[0].args->kv_heads);
  int64_t slots = 0;
  for (DecodeShare* task : tasks) {
    for (DecodeShare* share = task; share; share = share->next)
      share->slot = std::exchange(slots, slots + share->group->rows());
  }

  const int64_t padded = round_up(groups[0].args->head_dim, kLanes);
  const Scratch weighted(slots * padded), merged(padded);
  std::vector<SoftmaxState> states(slots);
  parallel_for(tasks.size(), threads_for(groups), [&](int64_t i) {
    attend_share(*tasks[i], weighted + tasks[i]->slot * padded, &states[tasks[i]->slot]);
  });

  for (size_t group = 0; group < groups.size(); ++group) {
    const DecodeShare *const begin = shares.data() + firsts[group], *const end =
                                                                        shares.data() + firsts[group + 1];
    for (int64_t row = 0; row < groups[group].rows(); ++row) {
      const SoftmaxState total = merge_shares(begin, end, row, weighted, states.data(), padded, merged);
      groups[group].finish(row, merged, total);
    }
  }
}

}  // namespace pf::cpu::PF_TARGET
