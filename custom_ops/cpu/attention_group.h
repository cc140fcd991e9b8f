// Attention's unit of work: one sequence's queries against one key/value head.
#pragma once

#include <cmath>
#include <vector>

#include "cpu/softmax.h"

namespace pf::cpu::PF_ISA {

struct Span {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  Span within(Span other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
};

// The query heads that share the key/value head are folded into rows, row = query * sharing + head,
// so K and V are read once for all of them and never repeated.
struct Group {
  const AttentionArgs* args;
  int64_t batch, kv_head, sharing;
  int64_t first_query, queries, first_key, keys;

  int64_t rows() const { return queries * sharing; }
  int64_t head_of(int64_t row) const { return kv_head * sharing + row % sharing; }
  Array query_row(const Heads& x, int64_t row) const {
    return x.row(batch, first_query + row / sharing, head_of(row));
  }
  Array key_row(const Heads& x, int64_t key) const { return x.row(batch, first_key + key, kv_head); }
  // The row's place in [batch, head, query].
  int64_t number_of(int64_t row) const {
    return (batch * args->heads + head_of(row)) * args->queries + first_query + row / sharing;
  }

  // The keys that causality and the window leave to a row, and to any of a run of rows.
  Span reach(int64_t row) const {
    const int64_t diagonal = row / sharing + keys - queries;
    return Span{diagonal - args->left, diagonal + args->right + 1}.within({0, keys});
  }
  Span reach(Span rows) const { return {reach(rows.begin).begin, reach(rows.end - 1).end}; }

  // Rows of K or V as contiguous floats, each padded to whole vectors.
  void widen_keys(const Heads& x, Span span, float* to) const {
    const int64_t size = args->head_dim, padded = round_up(size, kLanes);
    for (int64_t key = span.begin; key < span.end; ++key, to += padded) {
      if (key + 8 < keys) {  // rows are too far apart for the hardware's prefetcher
        const char* ahead = static_cast<const char*>(key_row(x, key + 8).data);
        for (int64_t byte = 0; byte < size * size_of(x.base.dtype); byte += 64)
          __builtin_prefetch(ahead + byte);
      }
      widen(key_row(x, key), size, to);
    }
  }

  // Writes a row's output, given its values weighted by exp(score - peak), and its statistics.
  void finish(int64_t row, const float* weighted, Normaliser n) const {
    const Array out = query_row(args->out, row);
    n.sum == 0 ? fill_zeros(out, args->head_dim) : narrow(weighted, args->head_dim, out, 1 / n.sum);
    if (args->lse) args->lse[number_of(row)] = n.peak + std::log(n.sum);
    if (args->stats) {
      args->stats[2 * number_of(row)] = n.peak;
      args->stats[2 * number_of(row) + 1] = reciprocal_or_zero(n.sum);
    }
  }
};

inline std::vector<Group> groups_of(const AttentionArgs& a) {
  std::vector<Group> groups;
  groups.reserve(a.batch * a.kv_heads);
  for (int64_t i = 0; i < a.batch; ++i) {
    Span queries{0, a.queries}, keys{0, a.keys};
    if (a.query_offsets) {
      queries = {a.query_offsets.index_at(i), a.query_offsets.index_at(i + 1)};
      keys = {a.key_offsets.index_at(i), a.key_offsets.index_at(i + 1)};
    }
    for (int64_t head = 0; head < a.kv_heads; ++head) {
      groups.push_back({&a, a.query_offsets ? 0 : i, head, a.heads / a.kv_heads, queries.begin,
                        queries.size(), keys.begin, keys.size()});
    }
  }
  return groups;
}

inline int threads_for(const std::vector<Group>& groups) {
  double work = 0;  // a key streams 2 D elements, and 8 rows of arithmetic on it take about as long again
  for (const Group& g : groups) work += 2.0 * g.args->head_dim * g.keys * (1 + g.rows() / 8.0);
  return threads_for(work);
}

// Zeroes the tokens of a packed tensor that lie past its last offset.
inline void zero_padding(const AttentionArgs& a, const Heads& x, Array offsets, int64_t tokens) {
  if (!offsets) return;
  const int64_t used = offsets.index_at(a.batch);
  fill_zeros(x.row(0, used, 0), (tokens - used) * x.token_stride);
}

}  // namespace pf::cpu::PF_ISA
