// The custom op for a language model's head and loss.
#pragma once

#include "api/cross_entropy.h"
#include "bindings/paddle/registry.h"

namespace pf::custom_op {

inline DataTypes loss_dtypes(const DataTypes&, const std::vector<DataTypes>&, const Attributes&) {
  return {DataType::FLOAT32, DataType::FLOAT32};
}

inline const Names kLossAttrs{"ignore_index: int64_t", "hidden_trains: bool", "weight_trains: bool"};

}  // namespace pf::custom_op

PD_BUILD_OP(paddle_fusion_linear_cross_entropy)
    .Inputs({"Hidden", "Weight", "Labels"})
    .Outputs({"Losses", "Lse"})
    .Attrs(Names(kLossAttrs))
    .SetKernelFn(kernel<pf::LinearCrossEntropy<false>>)
    .SetInferShapeFn(shapes_of_inputs<2, 2>)
    .SetInferDtypeFn(loss_dtypes);
PD_BUILD_GRAD_OP(paddle_fusion_linear_cross_entropy)
    .Inputs({"Hidden", "Weight", "Labels", "Lse", Grad("Losses")})
    .Outputs({Grad("Hidden"), Grad("Weight")})
    .Attrs(Names(kLossAttrs))
    .SetKernelFn(kernel<pf::LinearCrossEntropyGrad<false>>);
PF_NO_SECOND_GRADIENT(paddle_fusion_linear_cross_entropy);
