// The repetition penalty, to a new tensor or in place.
#pragma once

#include "bindings/launch.h"
#include "bindings/registry.h"

namespace pf::bindings {

inline PenaltyArgs read_penalty(const Call& call, const Tensor& logits, const Tensor& ids, float penalty) {
  const Shape shape = shape_of("logits", logits, 1, 2);
  const int64_t history = shape_of("input_ids", ids, 1, 2).back();
  const PenaltyArgs a{call.read("logits", logits, shape),
                      call.read("input_ids", ids, with_last(shape, history), kIndices),
                      rows_of(shape),
                      shape.back(),
                      history,
                      penalty};
  check_indices(call, "input_ids", a.ids, a.rows * a.history, a.vocabulary, true);
  return a;
}

inline void repetition_penalty_inplace(Tensor& logits, const Tensor& ids, float penalty) {
  Call call(logits);
  launch(call, read_penalty(call, logits, ids, penalty));
}

inline Tensors repetition_penalty(const Tensor& logits, const Tensor& ids, float penalty) {
  Call call(logits);
  PenaltyArgs a = read_penalty(call, logits, ids, penalty);
  Tensor copy = paddle::experimental::assign(logits);
  a.logits = call.read("logits", copy, logits.shape());
  launch(call, a);
  return {copy};
}

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_repetition_penalty)
    .Inputs({"Logits", "Ids"})
    .Outputs({"Out"})
    .Attrs({"penalty: float"})
    .SetKernelFn(PD_KERNEL(repetition_penalty))
    .PF_OUTPUTS_LIKE_INPUTS(0);

PD_BUILD_OP(paddle_fusion_repetition_penalty_inplace)
    .Inputs({"Logits", "Ids"})
    .Outputs({"Out"})
    .Attrs({"penalty: float"})
    .SetInplaceMap({{"Logits", "Out"}})
    .SetKernelFn(PD_KERNEL(repetition_penalty_inplace));
