// The repetition penalty.
#pragma once

#include "api/array.h"

namespace pf {

// In place: logits[row, id] is multiplied if negative, else divided, once for each id >= 0 in the row
struct PenaltyArgs {
  Array logits, ids;
  int64_t rows, vocab_size, history;
  float penalty;
};

}  // namespace pf
