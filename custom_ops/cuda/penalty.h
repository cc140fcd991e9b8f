// The repetition penalty. A block owns a tile of one row's vocabulary, and marks the ids that it has met in
// a bitmap: the thread that sets a bit penalises that logit, so a repeated id counts once.
#pragma once

#include "api/penalty.h"
#include "cuda/access.h"

namespace pf::cuda {

constexpr int kPenaltyTile = 32768;

__global__ void __launch_bounds__(kBlock) penalty_kernel(PenaltyArgs a) {
  __shared__ unsigned seen[kPenaltyTile / 32];
  for (int i = threadIdx.x; i < kPenaltyTile / 32; i += kBlock) seen[i] = 0;
  __syncthreads();

  int64_t row = blockIdx.x;
  const int64_t begin = take_axis(row, ceil_div(a.vocab_size, kPenaltyTile)) * kPenaltyTile;
  const int64_t end = begin + kPenaltyTile < a.vocab_size ? begin + kPenaltyTile : a.vocab_size;
  const Array logits = a.logits + row * a.vocab_size;
  bool bad = false;
  for (int64_t i = threadIdx.x; i < a.history; i += kBlock) {
    const int64_t id = a.ids.index_at(row * a.history + i);
    bad |= id >= a.vocab_size;
    if (id < begin || id >= end) continue;
    const unsigned offset = static_cast<unsigned>(id - begin), bit = 1u << offset % 32;
    if (atomicOr(&seen[offset / 32], bit) & bit) continue;
    const float logit = Scalars::load(logits, id)[0];
    Scalars::store(logits, id, {logit < 0 ? logit * a.penalty : logit / a.penalty});
  }
  if (!__syncthreads_or(bad)) return;
  for (int64_t id = begin + threadIdx.x; id < end; id += kBlock) Scalars::store(logits, id, {not_a_number()});
}

inline Failure penalize_repeats(const PenaltyArgs& a, void* stream) {
  return launch(penalty_kernel, a.rows * ceil_div(a.vocab_size, kPenaltyTile), dim3(kBlock), stream, a);
}

}  // namespace pf::cuda
