// A language model's head and loss together. Logits exist for one chunk of the vocabulary at a time;
// backward forms them again and turns them into  d(logits) = (softmax - one_hot) d(loss).
#pragma once

#include <cmath>

#include "cpu/linear.h"
#include "cpu/softmax.h"

namespace pf::cpu::PF_ISA {

// Calls body(first word, words, logits, stride) for chunks of about 8 MiB, or one column block if more.
template <class Body>
void for_each_logit_chunk(const CrossEntropyArgs& a, Body body) {
  const int64_t chunk =
      std::min(round_up(ceil_div(2 << 20, a.rows + 1), kColumnBlock), round_up(a.vocabulary, kLanes));
  const int64_t stride = chunk + 16;
  const Scratch logits(a.rows * stride);
  for (int64_t first = 0; first < a.vocabulary; first += chunk) {
    const int64_t words = std::min(chunk, a.vocabulary - first);
    matmul({a.hidden, a.depth}, {a.weight + first, a.vocabulary}, a.rows, a.depth, words, floats(logits),
           stride);
    body(first, words, +logits, stride);
  }
}

inline void run(const CrossEntropyArgs& a) {
  std::vector<Normaliser> totals(a.rows);
  for_each_logit_chunk(a, [&](int64_t first, int64_t words, float* logits, int64_t stride) {
    parallel_rows(a.rows, 3 * words, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t label = a.labels.index_at(row);
        if (first <= label && label < first + words) a.losses[row] = logits[row * stride + label - first];
        const Normaliser old = totals[row], chunk = exponentiate(logits + row * stride, words, old.peak);
        totals[row] = {chunk.peak, chunk.sum + old.sum * rescaling(old.peak, chunk.peak)};
      }
    });
  });
  for (int64_t row = 0; row < a.rows; ++row) {
    const float log_sum = std::log(totals[row].sum);
    a.lse[row] = totals[row].peak + log_sum;
    a.losses[row] = a.labels.index_at(row) == a.ignore_index ? 0 : totals[row].peak - a.losses[row] + log_sum;
  }
}

inline void run(const CrossEntropyGradArgs& grad) {
  const CrossEntropyArgs& a = grad.forward;
  const int64_t size = grad.hidden_grad ? a.rows * a.depth : 0;
  const Scratch hidden_sums(round_up(size, kLanes));
  std::fill_n(+hidden_sums, round_up(size, kLanes), 0.f);
  for_each_logit_chunk(a, [&](int64_t first, int64_t words, float* logits, int64_t stride) {
    parallel_rows(a.rows, 3 * words, [&](int64_t begin, int64_t end) {
      const FlushSubnormals flush;
      for (int64_t row = begin; row < end; ++row) {
        const int64_t label = a.labels.index_at(row);
        float* const line = logits + row * stride;
        const float incoming = label == a.ignore_index ? 0 : a.losses[row], lse = a.lse[row];
        for_each_vector(words, [&](int64_t i, auto lanes) PF_LAMBDA {
          store(line + i, exp_no_overflow(fill_tail(load(line + i), lanes, -kInfinity) - lse) * incoming);
        });
        if (first <= label && label < first + words) line[label - first] -= incoming;
      }
    });
    const Matrix logit_grads{floats(logits), stride};
    if (grad.hidden_grad) {
      matmul(logit_grads, {a.weight + first, a.vocabulary, false, true}, a.rows, words, a.depth,
             floats(hidden_sums), a.depth, floats(hidden_sums));
    }
    if (grad.weight_grad)
      matmul({a.hidden, a.depth, false, true}, logit_grads, a.depth, a.rows, words, grad.weight_grad + first,
             a.vocabulary);
  });
  narrow(hidden_sums, size, grad.hidden_grad);
}

}  // namespace pf::cpu::PF_ISA
