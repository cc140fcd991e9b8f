// A language model's head and its loss for each token.
#pragma once

#include "api/context.h"

namespace pf {

// losses[row] = logsumexp(hidden[row] weight) - its entry at labels[row]; 0 if that is ignore_index
struct CrossEntropyArgs {
  Array hidden, weight, labels;  // [rows, hidden_size], [hidden_size, vocab_size], [rows]
  float *losses, *lse;           // [rows]
  int64_t rows, hidden_size, vocab_size, ignore_index;
  bool transposed;  // the weight and its gradient are [vocab_size, hidden_size], as an embedding is
};

struct CrossEntropyGradArgs {
  CrossEntropyArgs forward;        // its `losses` holds the incoming gradient
  Array hidden_grad, weight_grad;  // each optional
};

// -> the losses, and each row's log-sum-exp for backward
template <bool kTransposed>
struct LinearCrossEntropy {
  Tensor hidden, weight, labels;
  int64_t ignore_index;
  bool hidden_trains, weight_trains;

  CrossEntropyArgs read_inputs(Context& context) const {
    CrossEntropyArgs a{};
    a.rows = shape_of("hidden", hidden, 2, 2)[0];
    a.hidden_size = hidden.shape[1];
    a.vocab_size = shape_of("weight", weight, 2, 2)[!kTransposed];
    a.transposed = kTransposed;
    a.ignore_index = ignore_index;
    a.hidden = context.read("hidden", hidden, hidden.shape);
    a.weight =
        context.read("weight", weight,
                     kTransposed ? Shape{a.vocab_size, a.hidden_size} : Shape{a.hidden_size, a.vocab_size});
    a.labels = context.read("labels", labels, {a.rows}, kIndices);
    for (int64_t row = 0; context.on_host() && row < a.rows; ++row) {
      if (a.labels.index_at(row) != ignore_index)
        context.check_indices("labels", a.labels + row, 1, a.vocab_size);
    }
    return a;
  }

  void run(Context& context) const {
    CrossEntropyArgs a = read_inputs(context);
    a.losses = context.output_floats({a.rows});
    a.lse = context.output_floats({a.rows});
    context.launch(&a);
  }
};

template <bool kTransposed>
struct LinearCrossEntropyGrad {
  LinearCrossEntropy<kTransposed> forward;
  Tensor lse;
  Gradient losses_grad;

  void run(Context& context) const {
    CrossEntropyGradArgs grad{forward.read_inputs(context)};
    CrossEntropyArgs& a = grad.forward;
    a.losses = context.read_floats("losses_grad", losses_grad, {a.rows});
    a.lse = context.read_floats("lse", lse, {a.rows});
    grad.hidden_grad =
        context.output_gradient_if(forward.hidden_trains, forward.hidden.shape, a.hidden.dtype);
    grad.weight_grad =
        context.output_gradient_if(forward.weight_trains, forward.weight.shape, a.weight.dtype);
    context.launch(&grad);
  }
};

}  // namespace pf
