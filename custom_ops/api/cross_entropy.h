// A language model's head and its loss for each token.
#pragma once

#include "api/array.h"

namespace pf {

// losses[row] = logsumexp(hidden[row] weight) - its entry at labels[row]; 0 if that is ignore_index
struct CrossEntropyArgs {
  Array hidden, weight, labels;  // [rows, hidden_size], [hidden_size, vocab_size], [rows]
  float *losses, *lse;           // [rows]
  int64_t rows, hidden_size, vocab_size, ignore_index;
};

struct CrossEntropyGradArgs {
  CrossEntropyArgs forward;        // its `losses` holds the incoming gradient
  Array hidden_grad, weight_grad;  // each optional
};

}  // namespace pf
