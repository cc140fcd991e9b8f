// The custom ops for linear layers. Their signatures name no weight format, so a weight's rank and dtype tell
// it.
#pragma once

#include "api/linear.h"
#include "bindings/paddle/registry.h"

namespace pf::custom_op {

inline PackedWeight exported_weight(const Tensor& data, const Tensor& scales, int64_t n) {
  const Shape& shape = shape_of("weight", data, 2, 3);
  if (shape.rank() == 2) return {WeightFormat::kRowMajor, data, scales, shape[0], n};
  constexpr WeightFormat kExported[] = {WeightFormat::kFloat32Panels, WeightFormat::kBFloat16Panels,
                                        WeightFormat::kFloat16Panels, WeightFormat::kInt8Panels};
  for (const WeightFormat format : kExported) {
    if (packed_format(format).dtype == data.array.dtype) return {format, data, scales, shape[1], n};
  }
  refuse("weight has a dtype that this op does not take here");
}

struct ExportedLinear {
  Tensor x;
  std::vector<Tensor> parameters;  // each weight, then its scales if it is int8, then its bias if it has one
  Tensor residual, norm_weight;
  std::vector<int64_t> widths;
  std::string_view activation;
  float norm_eps;

  void run(Context& context) const {
    Linear linear{x, {}, residual, norm_weight, {}, {}, activation, norm_eps, /*centred=*/false};
    size_t next = 0;
    const auto take = [&]() -> const Tensor& {
      require(next < parameters.size(), "there are too few parameters for ", widths.size(), " parts");
      return parameters[next++];
    };
    for (const int64_t width : widths) {
      const Tensor& weight = take();
      linear.first.weights.push_back(
          exported_weight(weight, weight.array.dtype == DType::kInt8 ? take() : Tensor{}, width));
      const bool has_bias = next < parameters.size() && parameters[next].shape.rank() == 1;
      linear.first.biases.push_back(has_bias ? take() : Tensor{});
    }
    require(next == parameters.size(), "the parameters do not make ", widths.size(), " parts");
    linear.run(context);
  }
};

struct ExportedFrozenMatmul {
  Tensor x, weight, bias, scales;
  int64_t width;

  void run(Context& context) const {
    const PackedWeight packed = exported_weight(weight, scales, width);
    FrozenMatmul{x, weight, bias, scales, packed.format, packed.k, width}.run(context);
  }
};

struct ExportedFrozenMatmulGrad {
  Gradient out_grad;
  Tensor weight, scales;
  int64_t width;

  void run(Context& context) const {
    const PackedWeight packed = exported_weight(weight, scales, width);
    FrozenMatmulGrad{out_grad, weight, scales, packed.format, packed.k, width}.run(context);
  }
};

inline Shapes linear_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attrs) {
  int64_t width = 0;
  for (const int64_t part : paddle::any_cast<Sizes>(attrs.at(0))) width += part;
  const bool gated = paddle::any_cast<std::string>(attrs.at(1)) == "swiglu";
  return {with_last(inputs.at(0), gated ? width / 2 : width)};
}

inline Shapes frozen_matmul_shapes(const Shapes& inputs, const std::vector<Shapes>&,
                                   const Attributes& attrs) {
  return {with_last(inputs.at(0), paddle::any_cast<int64_t>(attrs.at(0)))};
}
inline Shapes frozen_matmul_grad_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  return {with_last(inputs.at(0), inputs.at(1).at(inputs[1].size() - 2))};
}

inline Shapes matmul_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  return {with_last(inputs.at(0), inputs.at(1).at(1))};
}

}  // namespace pf::custom_op

PD_BUILD_OP(paddle_fusion_linear)
    .Inputs({"X", paddle::Vec("Parameters"), Optional("Residual"), Optional("NormWeight")})
    .Outputs({"Out"})
    .Attrs({"widths: std::vector<int64_t>", "activation: std::string", "norm_eps: float"})
    .SetKernelFn(kernel<ExportedLinear>)
    .SetInferShapeFn(linear_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);

PD_BUILD_OP(paddle_fusion_frozen_matmul)
    .Inputs({"X", "Weight", Optional("Bias"), Optional("Scales")})
    .Outputs({"Out"})
    .Attrs({"width: int64_t"})
    .SetKernelFn(kernel<ExportedFrozenMatmul>)
    .SetInferShapeFn(frozen_matmul_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PD_BUILD_GRAD_OP(paddle_fusion_frozen_matmul)
    .Inputs({Grad("Out"), "Weight", Optional("Scales")})
    .Outputs({Grad("X")})
    .Attrs({"width: int64_t"})
    .SetKernelFn(kernel<ExportedFrozenMatmulGrad>)
    .SetInferShapeFn(frozen_matmul_grad_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PF_NO_SECOND_GRADIENT(paddle_fusion_frozen_matmul);

PD_BUILD_OP(paddle_fusion_matmul)
    .Inputs({"X", "Weight", Optional("Bias")})
    .Outputs({"Out"})
    .Attrs({"x_trains: bool", "weight_trains: bool"})
    .SetKernelFn(kernel<pf::Matmul>)
    .SetInferShapeFn(matmul_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PD_BUILD_GRAD_OP(paddle_fusion_matmul)
    .Inputs({"X", "Weight", Optional("Bias"), Grad("Out")})
    .Outputs({Grad("X"), Grad("Weight"), Grad(Optional("Bias"))})
    .Attrs({"x_trains: bool", "weight_trains: bool"})
    .SetKernelFn(kernel<pf::MatmulGrad>);
PF_NO_SECOND_GRADIENT(paddle_fusion_matmul);
