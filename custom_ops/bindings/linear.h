// Linear layers: the fused form for inference, and a plain product with gradients.
// A weight is [K, N], or packed as [ceil(N / kPanel), K, kPanel]; int8 comes with a scale per column.
#pragma once

#include "bindings/activation.h"
#include "bindings/norm.h"

namespace pf::bindings {

inline Matrix read_weight(const Call& call, const Tensor& weight, const Tensor* scales, int64_t depth,
                          int64_t width) {
  require(0 <= width && width < int64_t{1} << 40, "a weight's width is ", width);
  const bool packed = shape_of("weight", weight, 2, 3).size() == 3;
  const Shape shape = packed ? Shape{(width + kPanel - 1) / kPanel, depth, kPanel} : Shape{depth, width};
  const Array base =
      scales ? call.read("weight", weight, shape, {DType::kInt8}) : call.read("weight", weight, shape);
  return {base, packed ? depth * kPanel : width, packed, false,
          scales ? call.read_floats("scales", *scales, {width}) : nullptr};
}

inline int64_t output_width(const std::vector<int64_t>& widths, const std::string& activation) {
  int64_t width = 0;
  for (const int64_t part : widths) width += part;
  return activation == "swiglu" ? width / 2 : width;
}

// `parameters` holds each weight, then its scales if it is int8, then its bias if it has one.
inline std::vector<LinearPart> read_parts(const Call& call, const Tensors& parameters, int64_t depth,
                                          const std::vector<int64_t>& widths) {
  std::vector<LinearPart> parts;
  auto next = parameters.begin();
  const auto take = [&]() -> const Tensor& {
    require(next != parameters.end() && next->defined(), "there are too few parameters for ", widths.size(),
            " parts");
    return *next++;
  };
  for (const int64_t width : widths) {
    const Tensor& weight = take();
    const Matrix matrix =
        read_weight(call, weight, weight.dtype() == DataType::INT8 ? &take() : nullptr, depth, width);
    const bool biased = next != parameters.end() && next->defined() && next->dims().size() == 1;
    parts.push_back({matrix, biased ? call.read("bias", take(), {width}) : Array{}, width});
  }
  require(next == parameters.end() && !parts.empty(), "the parameters do not make ", widths.size(), " parts");
  return parts;
}

// One plain [gate | up] weight becomes two parts.
inline void split_gate(std::vector<LinearPart>& parts) {
  if (parts.size() == 1 && !parts[0].weight.packed && parts[0].width % 2 == 0) {
    const int64_t half = parts[0].width /= 2;
    LinearPart up = parts[0];
    up.weight.base = up.weight.base + half, up.bias = up.bias + half;
    if (up.weight.scales) up.weight.scales += half;
    parts.push_back(up);
  }
  require(parts.size() == 2 && parts[0].width == parts[1].width,
          "swiglu takes a gate and an up part of one width");
}

// With `norm_weight`, the input is RMS-normalised first, which saves a decoder one call in three.
inline Tensors linear(const Tensor& x, const Tensors& parameters, const MaybeTensor& residual,
                      const MaybeTensor& norm_weight, const std::vector<int64_t>& widths,
                      const std::string& activation, float norm_eps) {
  if (present(norm_weight)) {
    return linear(norm(x, norm_weight, paddle::none, norm_eps, 0, false)[0], parameters, residual,
                  paddle::none, widths, activation, 0);
  }
  Call call(x);
  const Shape shape = shape_of("x", x, 1);
  const Array input = call.read("x", x, shape);
  std::vector<LinearPart> parts = read_parts(call, parameters, shape.back(), widths);
  const bool gated = activation == "swiglu";
  if (gated) split_gate(parts);
  const Shape out = with_last(shape, output_width(widths, activation));
  return launch(call, LinearArgs{{input, shape.back()},
                                 rows_of(shape),
                                 shape.back(),
                                 parts.data(),
                                 static_cast<int32_t>(parts.size()),
                                 call.make(out, input.dtype),
                                 out.back(),
                                 call.read("residual", residual, out),
                                 gated ? Activation::kSilu : activation_named(activation),
                                 gated});
}

inline Shapes linear_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes& attrs) {
  return {with_last(inputs.at(0), output_width(paddle::any_cast<std::vector<int64_t>>(attrs.at(0)),
                                               paddle::any_cast<std::string>(attrs.at(1))))};
}

// out[rows, part.width] = x[rows, depth] part
inline void multiply(const Call& call, const Matrix& x, int64_t rows, int64_t depth, const LinearPart& part,
                     Array out) {
  run(call, LinearArgs{x, rows, depth, &part, 1, out, part.width});
}

inline Matrix transposed(Matrix m) {
  m.transposed = true;
  return m;
}

inline Tensors frozen_matmul(const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                             const MaybeTensor& scales, int64_t width) {
  Call call(x);
  const Shape shape = shape_of("x", x, 1);
  const Array input = call.read("x", x, shape);
  const LinearPart part{read_weight(call, weight, present(scales) ? &*scales : nullptr, shape.back(), width),
                        call.read("bias", bias, {width}), width};
  multiply(call, {input, shape.back()}, rows_of(shape), shape.back(), part,
           call.make(with_last(shape, width), input.dtype));
  return call.results();
}

// x_grad = out_grad weight^T. A frozen layer does not keep x.
inline Tensors frozen_matmul_grad(const Tensor& out_grad, const Tensor& weight, const MaybeTensor& scales,
                                  int64_t width) {
  Call call(out_grad);
  const Shape shape = with_last(shape_of("out_grad", out_grad, 1), width),
              stored = shape_of("weight", weight, 2, 3);
  const int64_t depth = stored[stored.size() - 2];
  const Array incoming = call.read("out_grad", out_grad, shape);
  const LinearPart part{
      transposed(read_weight(call, weight, present(scales) ? &*scales : nullptr, depth, width)), {}, depth};
  multiply(call, {incoming, width}, rows_of(shape), width, part,
           call.make(with_last(shape, depth), incoming.dtype));
  return call.results();
}

inline Shapes frozen_matmul_shapes(const Shapes& inputs, const std::vector<Shapes>&,
                                   const Attributes& attrs) {
  return {with_last(inputs.at(0), paddle::any_cast<int64_t>(attrs.at(0)))};
}
inline Shapes frozen_matmul_grad_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  return {with_last(inputs.at(0), inputs.at(1).at(inputs[1].size() - 2))};
}

inline Tensors matmul(const Tensor& x, const Tensor& weight, const MaybeTensor& bias, bool, bool) {
  return frozen_matmul(x, weight, bias, paddle::none, shape_of("weight", weight, 2, 2)[1]);
}

// weight_grad = x^T out_grad, and bias_grad = ones out_grad.
inline Tensors matmul_grad(const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
                           const Tensor& out_grad, bool x_trains, bool weight_trains) {
  Call call(x);
  const Shape shape = shape_of("x", x, 1);
  const int64_t rows = rows_of(shape), depth = shape.back(), width = shape_of("weight", weight, 2, 2)[1];
  const Matrix input{call.read("x", x, shape), depth},
      matrix = read_weight(call, weight, nullptr, depth, width);
  const LinearPart incoming{{call.read("out_grad", out_grad, with_last(shape, width)), width}, {}, width};
  const Array x_grad = call.make_gradient(x_trains, shape, input.base.dtype);
  const Array weight_grad = call.make_gradient(weight_trains, {depth, width}, matrix.base.dtype);
  const Array bias_grad = call.make_gradient("bias", bias, {width});
  if (x_grad) multiply(call, incoming.weight, rows, width, {transposed(matrix), {}, depth}, x_grad);
  if (weight_grad) multiply(call, transposed(input), depth, rows, incoming, weight_grad);
  if (bias_grad) {
    std::vector<float> ones(rows, 1);
    multiply(call, {{ones.data()}, rows}, 1, rows, incoming, bias_grad);
  }
  return call.results();
}

inline Shapes matmul_shapes(const Shapes& inputs, const std::vector<Shapes>&, const Attributes&) {
  return {with_last(inputs.at(0), inputs.at(1).at(1))};
}

}  // namespace pf::bindings

PD_BUILD_OP(paddle_fusion_linear)
    .Inputs({"X", paddle::Vec("Parameters"), Optional("Residual"), Optional("NormWeight")})
    .Outputs({"Out"})
    .Attrs({"widths: std::vector<int64_t>", "activation: std::string", "norm_eps: float"})
    .SetKernelFn(PD_KERNEL(linear))
    .SetInferShapeFn(linear_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);

PD_BUILD_OP(paddle_fusion_frozen_matmul)
    .Inputs({"X", "Weight", Optional("Bias"), Optional("Scales")})
    .Outputs({"Out"})
    .Attrs({"width: int64_t"})
    .SetKernelFn(PD_KERNEL(frozen_matmul))
    .SetInferShapeFn(frozen_matmul_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PD_BUILD_GRAD_OP(paddle_fusion_frozen_matmul)
    .Inputs({Grad("Out"), "Weight", Optional("Scales")})
    .Outputs({Grad("X")})
    .Attrs({"width: int64_t"})
    .SetKernelFn(PD_KERNEL(frozen_matmul_grad))
    .SetInferShapeFn(frozen_matmul_grad_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PF_NO_SECOND_GRADIENT(paddle_fusion_frozen_matmul);

PD_BUILD_OP(paddle_fusion_matmul)
    .Inputs({"X", "Weight", Optional("Bias")})
    .Outputs({"Out"})
    .Attrs({"x_trains: bool", "weight_trains: bool"})
    .SetKernelFn(PD_KERNEL(pf::bindings::matmul))
    .SetInferShapeFn(matmul_shapes)
    .SetInferDtypeFn(dtypes_of_inputs<0>);
PD_BUILD_GRAD_OP(paddle_fusion_matmul)
    .Inputs({"X", "Weight", Optional("Bias"), Grad("Out")})
    .Outputs({Grad("X"), Grad("Weight"), Grad(Optional("Bias"))})
    .Attrs({"x_trains: bool", "weight_trains: bool"})
    .SetKernelFn(PD_KERNEL(matmul_grad));
PF_NO_SECOND_GRADIENT(paddle_fusion_matmul);
