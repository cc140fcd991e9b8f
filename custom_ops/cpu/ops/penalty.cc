// The repetition penalty: only the logits in the history are touched.
#include "api/penalty.h"

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"

namespace pf::cpu::PF_TARGET {
namespace {

// `seen` is scratch for one bit per token of the vocabulary.
void penalize_row(const PenaltyArgs& a, int64_t row, uint8_t* seen) {
  std::memset(seen, 0, ceil_div(a.vocab_size, 8));
  const MixedRow logits(a.logits + row * a.vocab_size);
  for (int64_t i = 0; i < a.history; ++i) {
    const int64_t id = a.ids.index_at(row * a.history + i);
    if (id < 0) continue;
    const uint8_t bit = 1 << id % 8;
    if (seen[id / 8] & bit) continue;
    seen[id / 8] |= bit;
    const Vec logit = logits.load(id, /*lanes=*/1);
    logits.store(id, logit < 0 ? logit * a.penalty : logit / a.penalty, /*lanes=*/1);
  }
}

}  // namespace

void penalize_repeats(const PenaltyArgs& a) {
  if (a.vocab_size == 0) return;
  const int64_t row_work = kLineFloats * a.history;  // each id fetches a cache line
  const int64_t bitmap_floats = ceil_div(a.vocab_size, 32);
  parallel_rows_in_place(a.rows, row_work, bitmap_floats, [&](int64_t begin, int64_t end, float* scratch) {
    for (int64_t row = begin; row < end; ++row) penalize_row(a, row, reinterpret_cast<uint8_t*>(scratch));
  });
}

}  // namespace pf::cpu::PF_TARGET
