// A language model's head and loss together. Logits exist for one chunk of the vocabulary at a time;
// backward forms them again and turns them into  d(logits) = (softmax - one_hot) d(loss).
#include "api/cross_entropy.h"

#include <cmath>
#include <vector>

#include "api/linear.h"
#include "cpu/gemm/blocking.h"
#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/ops/scores.h"
#include "cpu/simd/subnormals.h"

namespace pf::cpu::PF_TARGET {
namespace {

// C[M, N] = A[M, K] B[K, N] + residual
void matmul(const Matrix& A, const Matrix& B, int64_t M, int64_t N, int64_t K, Array C, int64_t c_stride,
            Array residual = {}) {
  const LinearPart part{B, {}, N};
  linear_forward({A, M, K, &part, 1, C, c_stride, residual});
}

// Every row's logits for the tokens from `first` to `first + size`.
struct VocabChunk {
  int64_t first, size;
  float* logits;
  int64_t stride;

  bool holds(int64_t token) const { return first <= token && token < first + size; }
  float* row(int64_t i) const { return logits + i * stride; }
};

// About 8 MiB of logits, or one block of columns if that is more.
int64_t vocab_chunk_size(const CrossEntropyArgs& a) {
  constexpr int64_t kChunkFloats = 2 << 20;
  return std::min(round_up(ceil_div(kChunkFloats, a.rows + 1), kBlockN), round_up(a.vocab_size, kLanes));
}

// [hidden_size, the tokens from `first` on]
Matrix weight_from(const CrossEntropyArgs& a, int64_t first) {
  if (a.transposed) return transposed(Matrix{a.weight + first * a.hidden_size, a.hidden_size});
  return {a.weight + first, a.vocab_size};
}

// Forms each chunk's logits in turn, and calls body(chunk).
template <class Body>
void for_each_vocab_chunk(const CrossEntropyArgs& a, Body body) {
  const int64_t step = vocab_chunk_size(a), stride = step + kLineFloats;
  const Scratch logits(a.rows * stride);
  for (int64_t first = 0; first < a.vocab_size; first += step) {
    const VocabChunk chunk{first, std::min(step, a.vocab_size - first), logits, stride};
    const Matrix hidden{a.hidden, a.hidden_size};
    matmul(hidden, weight_from(a, first), a.rows, chunk.size, a.hidden_size, floats(logits), stride);
    body(chunk);
  }
}

// Folds a chunk into each row's state, and leaves the label's logit in `losses` if the chunk holds it.
void advance_states(const CrossEntropyArgs& a, const VocabChunk& chunk, SoftmaxState* states) {
  parallel_rows(a.rows, kExpWork * chunk.size, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t label = a.labels.index_at(row);
      if (chunk.holds(label)) a.losses[row] = chunk.row(row)[label - chunk.first];
      const SoftmaxState old = states[row];
      const SoftmaxState added = exponentiate(chunk.row(row), chunk.size, old.row_max);
      states[row] = {added.row_max, added.sum + old.sum * rescaling(old.row_max, added.row_max)};
    }
  });
}

// Replaces logits with their gradients.
void differentiate_rows(const CrossEntropyArgs& a, const VocabChunk& chunk, int64_t begin, int64_t end) {
  const FlushSubnormals flush;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t label = a.labels.index_at(row);
    const float loss_grad = label == a.ignore_index ? 0 : a.losses[row];
    const float lse = a.lse[row];
    float* const logits = chunk.row(row);
    for_each_vector(chunk.size, [&](int64_t i, auto lanes) PF_LAMBDA {
      store(logits + i, exp_no_overflow(fill_tail(load(logits + i), lanes, -kInfinity) - lse) * loss_grad);
    });
    if (chunk.holds(label)) logits[label - chunk.first] -= loss_grad;
  }
}

// hidden_sums += d(logits) weight^T;  the chunk's columns of weight_grad = hidden^T d(logits)
void backpropagate_chunk(const CrossEntropyGradArgs& grad, const VocabChunk& chunk, Array hidden_sums) {
  const CrossEntropyArgs& a = grad.forward;
  parallel_rows(a.rows, kExpWork * chunk.size,
                [&](int64_t begin, int64_t end) { differentiate_rows(a, chunk, begin, end); });
  const Matrix logit_grads{floats(chunk.logits), chunk.stride};
  if (grad.hidden_grad) {
    const Matrix weight = weight_from(a, chunk.first);
    matmul(logit_grads, transposed(weight), a.rows, a.hidden_size, chunk.size, hidden_sums, a.hidden_size,
           hidden_sums);
  }
  const Matrix hidden{a.hidden, a.hidden_size};
  if (grad.weight_grad && a.transposed) {
    matmul(transposed(logit_grads), hidden, chunk.size, a.hidden_size, a.rows,
           grad.weight_grad + chunk.first * a.hidden_size, a.hidden_size);
  } else if (grad.weight_grad) {
    matmul(transposed(hidden), logit_grads, a.hidden_size, chunk.size, a.rows, grad.weight_grad + chunk.first,
           a.vocab_size);
  }
}

}  // namespace

void cross_entropy_forward(const CrossEntropyArgs& a) {
  std::vector<SoftmaxState> states(a.rows);
  for_each_vocab_chunk(a, [&](const VocabChunk& chunk) { advance_states(a, chunk, states.data()); });
  for (int64_t row = 0; row < a.rows; ++row) {
    const float row_max = states[row].row_max, log_sum = std::log(states[row].sum);
    const bool ignored = a.labels.index_at(row) == a.ignore_index;
    a.lse[row] = row_max + log_sum;
    a.losses[row] = ignored ? 0 : row_max - a.losses[row] + log_sum;
  }
}

void cross_entropy_backward(const CrossEntropyGradArgs& grad) {
  const CrossEntropyArgs& a = grad.forward;
  const int64_t size = grad.hidden_grad ? a.rows * a.hidden_size : 0;
  const Scratch hidden_sums(round_up(size, kLanes));
  std::fill_n(hidden_sums.data(), round_up(size, kLanes), 0.f);
  for_each_vocab_chunk(
      a, [&](const VocabChunk& chunk) { backpropagate_chunk(grad, chunk, floats(hidden_sums)); });
  narrow(hidden_sums, size, grad.hidden_grad);
}

}  // namespace pf::cpu::PF_TARGET
