// Mixtures of experts: choosing each token's experts, and summing what they give.
#pragma once

#include "api/linear.h"

namespace pf {

// score = softmax or sigmoid of the logits. The experts with the largest score + bias are chosen, best first
// and the lower on a tie, from the `top_groups` groups whose best `group_top` have the largest sum.
struct RouteArgs {
  Array logits;     // [tokens, experts]
  Array bias;       // [experts], optional
  Array weights;    // [tokens, top_k]: scale * the chosen scores, which `renormalize` makes sum to 1 first
  int64_t* chosen;  // [tokens, top_k]
  int64_t tokens, experts, top_k, groups, top_groups, group_top;
  bool sigmoid, renormalize;
  float scale;
};

struct Routing {
  Tensor bias;
  int64_t top_k, groups, top_groups, group_top;
  bool sigmoid, renormalize;
  float scale;

  // The tokens are left to the caller.
  RouteArgs read(Context& context, int64_t experts) const {
    require(0 < top_groups && top_groups <= groups && experts % groups == 0 && group_top > 0, experts,
            " experts do not make ", groups, " groups, of which ", top_groups, " are kept");
    require(0 < top_k && top_k <= experts / groups * top_groups, "top_k is ", top_k, "; expected 1 to ",
            experts / groups * top_groups);
    const Array shift = context.read_optional("bias", bias, {experts});
    return {{},     shift,      {},        nullptr, 0,           experts, top_k,
            groups, top_groups, group_top, sigmoid, renormalize, scale};
  }
};

// -> weights, experts
struct MoeRoute {
  Tensor logits;
  Routing routing;

  void run(Context& context) const {
    const Shape& shape = shape_of("logits", logits, 1);
    RouteArgs a = routing.read(context, shape.last());
    a.logits = context.read("logits", logits, shape);
    a.weights = context.output(shape.with_last(a.top_k), a.logits.dtype);
    a.chosen = static_cast<int64_t*>(context.output(shape.with_last(a.top_k), DType::kInt64).data);
    a.tokens = shape.rows();
    context.launch(&a);
  }
};

struct Expert {
  BoundLinear gate_up, down;
};

// out = residual + the sum over a token's choices of weight * down(gate_up(x)), in the order of the choices
struct ExpertsArgs {
  Array x;                // [tokens, hidden]
  Array weights, chosen;  // [tokens, top_k]; a negative choice adds nothing
  Array residual, out;    // as x; the residual is optional, and may be `out`
  int64_t tokens, top_k, hidden;
  const std::vector<Expert>* experts;
};

struct Experts {
  std::vector<Projection> gate_up, down;
  std::string_view activation;

  std::vector<Expert> read(Context& context, int64_t hidden) const {
    require(gate_up.size() == down.size(), "there are ", gate_up.size(), " and ", down.size(), " experts");
    std::vector<Expert> experts(down.size());
    for (size_t i = 0; i < experts.size(); ++i) {
      experts[i].gate_up.read(context, gate_up[i], hidden, activation);
      experts[i].down.read(context, down[i], experts[i].gate_up.width(), "identity");
      require(experts[i].down.width() == hidden, "expert ", i, " does not give ", hidden, " channels");
    }
    return experts;
  }
};

struct MoeExperts {
  Tensor x, weights, chosen, residual;
  Experts experts;

  void run(Context& context) const {
    const Shape& shape = shape_of("x", x, 1);
    const Shape choices = shape.with_last(shape_of("chosen", chosen, 1).last());
    const std::vector<Expert> bound = experts.read(context, shape.last());
    ExpertsArgs a{context.read("x", x, shape), context.read("weights", weights, choices),
                  context.read("chosen", chosen, choices, kIndices),
                  context.read_optional("residual", residual, shape)};
    context.check_indices("chosen", a.chosen, choices.elements(), bound.size(), true);
    a.out = context.output(shape, a.x.dtype);
    a.tokens = shape.rows();
    a.top_k = choices.last();
    a.hidden = shape.last();
    a.experts = &bound;
    if (a.out) context.launch(&a);
  }
};

}  // namespace pf
