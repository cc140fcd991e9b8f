// Attention's unit of work: one sequence's queries against one key/value head.
#pragma once

#include <cmath>
#include <vector>

#include "api/attention.h"
#include "cpu/ops/parallel.h"
#include "cpu/ops/scores.h"

namespace pf::cpu::PF_TARGET {

struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Span within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// The query heads that share the key/value head are folded into rows, row = query * group_size + head,
// so K and V are read once for all of them and never repeated.
struct Group {
  const AttentionArgs* args;
  int64_t batch, kv_head, group_size;
  int64_t first_query, queries, first_key, keys;
  Array pages;  // its row of the page table, if there is one

  int64_t rows() const { return queries * group_size; }
  int64_t head_of(int64_t row) const { return kv_head * group_size + row % group_size; }
  Array query_row(const Heads& x, int64_t row) const {
    return x.row(batch, first_query + row / group_size, head_of(row));
  }
  Array key_row(const Heads& x, int64_t key) const {
    if (!pages) return x.row(batch, first_key + key, kv_head);
    const int64_t page_size = args->paging.page_size;
    return x.row(pages.index_at(key / page_size), key % page_size, kv_head);
  }
  // The keys from `key` on that lie one stride apart.
  int64_t run_from(int64_t key) const {
    return pages ? args->paging.page_size - key % args->paging.page_size : keys - key;
  }
  // The row's place in [batch, head, query].
  int64_t number_of(int64_t row) const {
    return (batch * args->heads + head_of(row)) * args->queries + first_query + row / group_size;
  }

  // The keys that causality and the window leave to a row, and to any of a run of rows.
  Span key_range(int64_t row) const {
    const int64_t diagonal = row / group_size + keys - queries;
    return Span{diagonal - args->left, diagonal + args->right + 1}.within({0, keys});
  }
  Span key_range(Span rows) const { return {key_range(rows.begin).begin, key_range(rows.end - 1).end}; }

  // Rows of K or V as contiguous floats, each padded to whole vectors.
  PF_INLINE void widen_keys(const Heads& x, Span span, float* to) const {
    constexpr int64_t kPrefetchKeys = 8;
    const int64_t head_dim = args->head_dim, padded = round_up(head_dim, kLanes);
    for (int64_t key = span.begin; key < span.end; ++key) {
      if (key + kPrefetchKeys < keys) {  // rows are too far apart for the hardware's prefetcher
        const char* ahead = static_cast<const char*>(key_row(x, key + kPrefetchKeys).data);
        for (int64_t byte = 0; byte < head_dim * size_of(x.base.dtype); byte += 64) {
          __builtin_prefetch(ahead + byte);
        }
      }
      widen(key_row(x, key), head_dim, to);
      to += padded;
    }
  }

  // Writes a row's output, given its values weighted by exp(score - row_max), and its statistics.
  void finish(int64_t row, const float* weighted, SoftmaxState state) const {
    const Array out = query_row(args->out, row);
    if (state.sum == 0) {
      fill_zeros(out, args->head_dim);
    } else {
      narrow(weighted, args->head_dim, out, 1 / state.sum);
    }
    if (args->lse) args->lse[number_of(row)] = state.row_max + std::log(state.sum);
    if (args->stats) {
      args->stats[2 * number_of(row)] = state.row_max;
      args->stats[2 * number_of(row) + 1] = reciprocal_or_zero(state.sum);
    }
  }
};

inline std::vector<Group> groups_of(const AttentionArgs& a) {
  std::vector<Group> groups;
  groups.reserve(a.batch * a.kv_heads);
  for (int64_t i = 0; i < a.batch; ++i) {
    Span queries{0, a.queries}, keys{0, a.keys};
    if (a.query_offsets) queries = {a.query_offsets.index_at(i), a.query_offsets.index_at(i + 1)};
    if (a.key_offsets) keys = {a.key_offsets.index_at(i), a.key_offsets.index_at(i + 1)};
    if (a.paging.lengths) keys = {0, a.paging.lengths.index_at(i)};
    for (int64_t head = 0; head < a.kv_heads; ++head) {
      groups.push_back({&a, a.query_offsets ? 0 : i, head, a.heads / a.kv_heads, queries.begin,
                        queries.size(), keys.begin, keys.size(), a.paging.table + i * a.paging.table_stride});
    }
  }
  return groups;
}

inline int threads_for(const std::vector<Group>& groups) {
  double work = 0;  // a key streams 2 D elements, and 8 rows of arithmetic on it take about as long again
  for (const Group& g : groups) work += 2.0 * g.args->head_dim * g.keys * (1 + g.rows() / 8.0);
  return threads_for(work);
}

}  // namespace pf::cpu::PF_TARGET
