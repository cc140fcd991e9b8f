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

struct Sampling {
  Tensor filters, draws;

  // -> the tokens. The logits are left to the caller.
  SampleArgs read(Context& context, int64_t rows, int64_t vocab_size) const {
    SampleArgs a{};
    a.filters = reinterpret_cast<const Filters*>(context.read_floats("filters", filters, {rows, 4}));
    a.draws = context.read_floats("draws", draws, {rows});
    a.tokens = static_cast<int64_t*>(context.output({rows}, DType::kInt64).data);
    a.rows = rows;
    a.vocab_size = vocab_size;
    require(vocab_size > 0, "the vocabulary is empty");
    return a;
  }
};

struct Sample {
  Tensor logits;
  Sampling sampling;

  void run(Context& context) const {
    const Shape& shape = shape_of("logits", logits, 2, 2);
    const Array values = context.read("logits", logits, shape);
    SampleArgs a = sampling.read(context, shape[0], shape[1]);
    a.logits = values;
    context.launch(&a);
  }
};

}  // namespace pf
