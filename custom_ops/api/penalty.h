// The repetition penalty.
#pragma once

#include "api/context.h"

namespace pf {

// In place: logits[row, id] is multiplied if negative, else divided, once for each id >= 0 in the row
struct PenaltyArgs {
  Array logits, ids;
  int64_t rows, vocab_size, history;
  float penalty;
};

struct RepetitionPenaltyInPlace {
  InPlace logits;
  Tensor ids;
  float penalty;

  void run(Context& context) const {
    const Shape& shape = shape_of("logits", logits, 1, 2);
    PenaltyArgs a{};
    a.rows = shape.rows();
    a.vocab_size = shape.last();
    a.history = shape_of("input_ids", ids, 1, 2).last();
    a.penalty = penalty;
    a.logits = context.modify("logits", logits, shape);
    a.ids = context.read("input_ids", ids, shape.with_last(a.history), kIndices);
    context.check_indices("input_ids", a.ids, a.rows * a.history, a.vocab_size, true);
    context.launch(&a);
  }
};

struct RepetitionPenalty {
  Tensor logits, ids;
  float penalty;

  void run(Context& context) const {
    Context::check("logits", logits, shape_of("logits", logits, 1, 2), kFloats);
    RepetitionPenaltyInPlace{{context.clone(logits, Context::Role::kOutput)}, ids, penalty}.run(context);
  }
};

}  // namespace pf
