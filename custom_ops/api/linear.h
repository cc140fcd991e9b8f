// Linear layers.
#pragma once

#include <vector>

#include "api/activation.h"
#include "api/norm.h"
#include "api/weight.h"

namespace pf {

struct LinearPart {
  Matrix weight;  // [k, n]
  Array bias;     // [n], optional
  int64_t n;
};

// out = activation([x weight + bias for each part, side by side]) + residual
struct LinearArgs {
  Matrix x;  // [m, k], in WeightFormat::kRowMajor
  int64_t m, k;
  const LinearPart* parts;
  int32_t part_count;
  Array out;
  int64_t out_stride;
  Array residual = {};  // laid out as out, which it may be; optional
  Activation activation = Activation::kIdentity;
  bool gated = false;  // two equal parts: activation(first) * second

  // For inference, on contiguous rows of x.
  bool may_round_x = false;          // to the dtype of weights that are in words
  const NormArgs* norm = nullptr;    // applied to x first; its x, out and sizes are not read
  const LinearArgs* next = nullptr;  // reads this layer's result, in place of `out` and of its own x
};

// One row-major [gate | up] weight becomes two parts.
inline void split_gate_and_up(std::vector<LinearPart>& parts) {
  if (parts.size() == 1 && parts[0].weight.format == WeightFormat::kRowMajor && parts[0].n % 2 == 0) {
    parts[0].n /= 2;
    LinearPart up = parts[0];
    up.weight.base = up.weight.base + up.n;
    up.bias = up.bias + up.n;
    if (up.weight.scales) up.weight.scales += up.n;
    parts.push_back(up);
  }
  require(parts.size() == 2 && parts[0].n == parts[1].n,
          "a gated layer takes a gate and an up part of one width");
}

// Weights that read one input, side by side.
struct Projection {
  std::vector<PackedWeight> weights;
  std::vector<Tensor> biases;  // one for each weight, which may be absent

  // All but x, out and residual. The result points into `parts`. "swiglu" and "geglu" halve the width.
  LinearArgs read(Context& context, const Shape& x, std::string_view activation,
                  std::vector<LinearPart>& parts) const {
    require(!weights.empty() && biases.size() == weights.size(), "there are ", weights.size(),
            " weights and ", biases.size(), " biases");
    parts.reserve(weights.size() + 1);
    for (size_t i = 0; i < weights.size(); ++i) {
      const PackedWeight& weight = weights[i];
      require(weight.k == x.last(), "x has shape ", x, "; expected a last axis of ", weight.k);
      parts.push_back({weight.read(context), context.read_optional("bias", biases[i], {weight.n}), weight.n});
    }
    LinearArgs a{};
    a.gated = activation == "swiglu" || activation == "geglu";
    a.activation = activation_named(!a.gated ? activation : activation == "swiglu" ? "silu" : "gelu_tanh");
    if (a.gated) split_gate_and_up(parts);
    a.parts = parts.data();
    a.part_count = parts.size();
    for (int i = 0; i < (a.gated ? 1 : a.part_count); ++i) a.out_stride += parts[i].n;
    a.m = x.rows();
    a.k = a.x.stride = x.last();
    a.may_round_x = true;
    return a;
  }
};

// A product with all but its rows.
struct BoundLinear {
  std::vector<LinearPart> parts;
  LinearArgs args{};

  void read(Context& context, const Projection& projection, int64_t k, std::string_view activation) {
    args = projection.read(context, {k}, activation, parts);
  }
  explicit operator bool() const { return !parts.empty(); }
  int64_t width() const { return args.out_stride; }

  LinearArgs on(int64_t rows, Array x, Array out, Array residual = {}, const NormArgs* norm = nullptr) const {
    LinearArgs call = args;
    call.m = rows;
    call.x.base = x;
    call.out = out;
    call.residual = residual;
    call.norm = norm;
    return call;
  }
};

// For inference: activation(norm(x) first) second + residual. The norm is there if it has a weight, and the
// second projection if it has any.
struct Linear {
  Tensor x;
  Projection first;
  Tensor residual, norm_weight, norm_bias;
  Projection second;
  std::string_view activation;
  float norm_eps;
  bool centred;
  float weight_offset;

  void run(Context& context) const {
    const Shape& shape = shape_of("x", x, 1);
    std::vector<LinearPart> first_parts, second_parts;
    LinearArgs a = first.read(context, shape, activation, first_parts), next{};
    a.x.base = context.read("x", x, shape);

    NormArgs norm{};
    norm.weight = context.read_optional("norm_weight", norm_weight, {a.k});
    norm.bias = context.read_optional("norm_bias", norm_bias, {a.k});
    norm.eps = norm_eps;
    norm.centred = centred;
    norm.weight_offset = weight_offset;
    if (norm_weight) a.norm = &norm;

    if (!second.weights.empty()) {
      next = second.read(context, shape.with_last(a.out_stride), "identity", second_parts);
      a.next = &next;
    }
    LinearArgs& last = a.next ? next : a;
    last.residual = context.read_optional("residual", residual, shape.with_last(last.out_stride));
    last.out = context.output(shape.with_last(last.out_stride), a.x.base.dtype);
    if (last.out) context.launch(&a);
  }
};

// out[m, part.n] = x[m, k] part
inline void run_matmul(Context& context, const Matrix& x, int64_t m, int64_t k, const LinearPart& part,
                       Array out) {
  const LinearArgs a{x, m, k, &part, 1, out, part.n};
  context.launch(&a);
}

inline Matrix transposed(Matrix matrix) {
  matrix.transposed = !matrix.transposed;
  return matrix;
}

// x weight + bias, with a gradient for x alone.
struct FrozenMatmul {
  Tensor x, weight, bias, scales;
  WeightFormat format;
  int64_t k, n;

  void run(Context& context) const {
    const Shape shape = shape_of("x", x, 1).with_last(k);
    const Matrix input{context.read("x", x, shape), k};
    const LinearPart part{PackedWeight{format, weight, scales, k, n}.read(context),
                          context.read_optional("bias", bias, {n}), n};
    run_matmul(context, input, shape.rows(), k, part, context.output(shape.with_last(n), input.base.dtype));
  }
};

// x_grad = out_grad weight^T. A frozen layer does not keep x.
struct FrozenMatmulGrad {
  Gradient out_grad;
  Tensor weight, scales;
  WeightFormat format;
  int64_t k, n;

  void run(Context& context) const {
    const Shape shape = shape_of("out_grad", out_grad, 1).with_last(n);
    const Matrix incoming{context.read("out_grad", out_grad, shape), n};
    const LinearPart part{transposed(PackedWeight{format, weight, scales, k, n}.read(context)), {}, k};
    run_matmul(context, incoming, shape.rows(), n, part,
               context.output(shape.with_last(k), incoming.base.dtype));
  }
};

// x weight + bias, for a row-major weight that trains.
struct Matmul {
  Tensor x, weight, bias;
  bool x_trains, weight_trains;

  void run(Context& context) const {
    const Shape& shape = shape_of("weight", weight, 2, 2);
    FrozenMatmul{x, weight, bias, {}, WeightFormat::kRowMajor, shape[0], shape[1]}.run(context);
  }
};

// x_grad = out_grad weight^T;  weight_grad = x^T out_grad;  bias_grad = ones out_grad
struct MatmulGrad {
  Matmul forward;
  Gradient out_grad;

  void run(Context& context) const {
    const Shape& shape = shape_of("x", forward.x, 1);
    const int64_t m = shape.rows(), k = shape.last(), n = shape_of("weight", forward.weight, 2, 2)[1];
    const Matrix x{context.read("x", forward.x, shape), k};
    const Matrix weight{context.read("weight", forward.weight, {k, n}), n};
    const Matrix incoming{context.read("out_grad", out_grad, shape.with_last(n)), n};
    const Array x_grad = context.output_gradient_if(forward.x_trains, shape, x.base.dtype);
    const Array weight_grad = context.output_gradient_if(forward.weight_trains, {k, n}, weight.base.dtype);
    const Array bias_grad = context.output_gradient("bias", forward.bias, {n});
    if (x_grad) run_matmul(context, incoming, m, n, {transposed(weight), {}, k}, x_grad);
    if (weight_grad) run_matmul(context, transposed(x), k, m, {incoming, {}, n}, weight_grad);
    if (bias_grad) {
      std::vector<float> ones(m, 1);
      run_matmul(context, {{ones.data()}, m}, 1, m, {incoming, {}, n}, bias_grad);
    }
  }
};

}  // namespace pf
