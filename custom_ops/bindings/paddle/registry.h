// What the ops' registrations share. Exported programs name the ops, so no name or signature may change.
#pragma once

#include "bindings/paddle/call.h"

namespace pf::custom_op {

using paddle::Grad;
using paddle::Optional;
using Names = std::vector<std::string>;
using Sizes = std::vector<int64_t>;  // in a static graph, -1 is a size that is not known
using Shapes = std::vector<Sizes>;
using DataTypes = std::vector<DataType>;
using Attributes = std::vector<paddle::any>;

inline Sizes with_last(const Sizes& sizes, int64_t size) {
  return to_paddle(from_paddle(sizes).with_last(size));
}

// Static-graph inference in which the outputs have the shapes and dtypes of the inputs numbered kInputs.
// An absent input has no gradient, and so no entry.
template <size_t... kInputs>
Shapes shapes_of_inputs(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  Shapes shapes{inputs.at(kInputs)...};
  shapes.erase(std::remove(shapes.begin(), shapes.end(), Sizes{}), shapes.end());
  return shapes;
}
template <size_t... kInputs>
DataTypes dtypes_of_inputs(const DataTypes& inputs, const std::vector<DataTypes>&, const Attributes&) {
  DataTypes dtypes{inputs.at(kInputs)...};
  dtypes.erase(std::remove(dtypes.begin(), dtypes.end(), DataType::UNDEFINED), dtypes.end());
  return dtypes;
}
#define PF_OUTPUTS_LIKE_INPUTS(...) \
  SetInferShapeFn(shapes_of_inputs<__VA_ARGS__>).SetInferDtypeFn(dtypes_of_inputs<__VA_ARGS__>)

// The first input's dtype, then kStatistics outputs in float32.
template <size_t kStatistics>
DataTypes dtypes_with_statistics(const DataTypes& inputs, const std::vector<DataTypes>&, const Attributes&) {
  DataTypes dtypes(1 + kStatistics, DataType::FLOAT32);
  dtypes[0] = inputs.at(0);
  return dtypes;
}

inline void refuse_second_gradient(paddle::CustomOpKernelContext*) {
  PADDLE_THROW(
      common::errors::Unimplemented("paddle_fusion's kernels have no second-order gradient; run the forward "
                                    "pass under paddle_fusion.use_backend(\"paddle\")"));
}

// Names the gradient of each input, or of each output, of an op's gradient op.
inline Names second_gradients(const char* op, const Names& (*names_of)(const paddle::OpMetaInfo&)) {
  Names names = names_of(paddle::OpMetaInfoMap::Instance()[op].at(1));
  for (std::string& name : names) name = Grad(name);
  return names;
}

// Without a double-gradient op, Paddle would take a gradient op's outputs for constants. This one raises.
#define PF_NO_SECOND_GRADIENT(op)                                          \
  PD_BUILD_DOUBLE_GRAD_OP(op)                                              \
      .Inputs(second_gradients(#op, paddle::OpMetaInfoHelper::GetOutputs)) \
      .Outputs(second_gradients(#op, paddle::OpMetaInfoHelper::GetInputs)) \
      .SetKernelFn(refuse_second_gradient)

}  // namespace pf::custom_op

// Paddle registers ops only from the global namespace. The binding is one translation unit.
using namespace pf::custom_op;
