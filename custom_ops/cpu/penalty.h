// The repetition penalty: only the logits in the history are touched.
#pragma once

#include <vector>

#include "cpu/parallel.h"

namespace pf::cpu::PF_ISA {

inline void run(const PenaltyArgs& a) {
  parallel_rows(a.rows, 16 * a.history, [&](int64_t begin, int64_t end) {
    std::vector<bool> seen;
    for (int64_t row = begin; row < end; ++row) {
      seen.assign(a.vocabulary, false);
      const MixedRow logits(a.logits + row * a.vocabulary);
      for (int64_t i = 0; i < a.history; ++i) {
        const int64_t id = a.ids.index_at(row * a.history + i);
        if (id < 0 || seen[id]) continue;
        seen[id] = true;
        const Vec logit = logits.load(id, 1);
        logits.store(id, logit < 0 ? logit * a.penalty : logit / a.penalty, 1);
      }
    }
  });
}

}  // namespace pf::cpu::PF_ISA
