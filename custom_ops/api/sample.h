// Choosing each row's next token.
#pragma once

#include "api/context.h"

namespace pf {

// One row of a float32 [rows, 4] tensor. Whatever it holds, the kernel stays within the row of logits.
struct Filters {
  float temperature;  // 0 is greedy
  float top_k;        // 0 keeps all
  float top_p, min_p;
};

// A row's token is the first at which the cumulative probability of those kept exceeds the row's draw.
// It is -1 if the row holds a NaN, or only -inf.
struct SampleArgs {
  Array logits;  // [rows, vocab_size]
  const Filters* filters;
  const float* draws;  // in [0, 1)
  int64_t* tokens;
  int64_t rows, vocab_size;
};

// -> the tokens
struct Sample {
  Tensor logits, filters, draws;

  void run(Context& context) const {
    const Shape& shape = shape_of("logits", logits, 2, 2);
    SampleArgs a{context.read("logits", logits, shape)};
    a.rows = shape[0];
    a.vocab_size = shape[1];
    require(a.vocab_size > 0, "the vocabulary is empty");
    a.filters = reinterpret_cast<const Filters*>(context.read_floats("filters", filters, {a.rows, 4}));
    a.draws = context.read_floats("draws", draws, {a.rows});
    a.tokens = static_cast<int64_t*>(context.output({a.rows}, DType::kInt64).data);
    context.launch(&a);
  }
};

}  // namespace pf
