// A language model's head and its loss for each token.
#pragma once

#include "bindings/launch.h"
#include "bindings/registry.h"

namespace pf::bindings {

// All but `losses` and `lse`.
inline CrossEntropyArgs read_head(const Call& call, const Tensor& hidden, const Tensor& weight,
                                  const Tensor& labels, int64_t ignore_index) {
  const Shape shape = shape_of("hidden", hidden, 2, 2);
  const int64_t rows = shape[0], depth = shape[1], vocabulary = shape_of("weight", weight, 2, 2)[1];
  const CrossEntropyArgs a{call.read("hidden", hidden, shape),
                           call.read("weight", weight, {depth, vocabulary}),
                           call.read("labels", labels, {rows}, kIndices),
                           nullptr,
                           nullptr,
                           rows,
                           depth,
                           vocabulary,
                           ignore_index};
  for (int64_t row = 0; call.on_host() && row < rows; ++row) {
    if (a.labels.index_at(row) != ignore_index) check_indices(call, "labels", a.labels + row, 1, vocabulary);
  }
  return a;
}

inline Tensors linear_cross_entropy(const Tensor& hidden, const Tensor& weight, const Tensor& labels,
                                    int64_t ignore_index, bool, bool) {
  Call call(hidden);
  CrossEntropyArgs a = read_head(call, hidden, weight, labels, ignore_index);
  a.losses = call.make_floats({a.rows});
  a.lse = call.make_floats({a.rows});
  return launch(call, a);
}

inline Tensors linear_cross_entropy_grad(const Tensor& hidden, const Tensor& weight, const Tensor& labels,
                                         const Tensor& lse, const Tensor& losses_grad, int64_t ignore_index,
                                         bool hidden_trains, bool weight_trains) {
  Call call(hidden);
  CrossEntropyGradArgs grad{read_head(call, hidden, weight, labels, ignore_index)};
  CrossEntropyArgs& a = grad.forward;
  a.losses = call.read_floats("losses_grad", losses_grad, {a.rows});
  a.lse = call.read_floats("lse", lse, {a.rows});
  grad.hidden_grad = call.make_gradient(hidden_trains, hidden.shape(), a.hidden.dtype);
  grad.weight_grad = call.make_gradient(weight_trains, weight.shape(), a.weight.dtype);
  return launch(call, grad);
}

inline DataTypes loss_dtypes(const DataTypes&, const std::vector<DataTypes>&, const Attributes&) {
  return {DataType::FLOAT32, DataType::FLOAT32};
}

inline const Names kLossAttrs{"ignore_index: int64_t", "hidden_trains: bool", "weight_trains: bool"};

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_linear_cross_entropy)
    .Inputs({"Hidden", "Weight", "Labels"})
    .Outputs({"Losses", "Lse"})
    .Attrs(Names(kLossAttrs))
    .SetKernelFn(PD_KERNEL(linear_cross_entropy))
    .SetInferShapeFn(shapes_of_inputs<2, 2>)
    .SetInferDtypeFn(loss_dtypes);
PD_BUILD_GRAD_OP(paddle_fusion_linear_cross_entropy)
    .Inputs({"Hidden", "Weight", "Labels", "Lse", Grad("Losses")})
    .Outputs({Grad("Hidden"), Grad("Weight")})
    .Attrs(Names(kLossAttrs))
    .SetKernelFn(PD_KERNEL(linear_cross_entropy_grad));
PF_NO_SECOND_GRADIENT(paddle_fusion_linear_cross_entropy);
