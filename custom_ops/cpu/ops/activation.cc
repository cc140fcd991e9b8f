// SwiGLU, GeGLU and bias + activation, each in one pass.
#include "api/activation.h"

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/simd/math.h"

namespace pf::cpu::PF_TARGET {
namespace {

// out = f(x) * up, or f(x + bias)
struct ForwardRows {
  const ActivationArgs& a;
  int64_t begin, end;

  template <class R, Activation kActivation>
  void run(const float* bias) const {
    const int64_t width = a.width;
    for (int64_t row = begin; row < end; ++row) {
      const R x(a.x + row * a.stride), up(a.up + row * a.stride), out(a.out + row * width);
      if (a.up) {
        for_each_vector(width, [&](int64_t i, auto lanes) PF_LAMBDA {
          out.store(i, activate<kActivation>(x.load(i, lanes)).value * up.load(i, lanes), lanes);
        });
      } else {
        for_each_vector(width, [&](int64_t i, auto lanes) PF_LAMBDA {
          out.store(i, activate<kActivation>(x.load(i, lanes) + load(bias + i)).value, lanes);
        });
      }
    }
  }
};

// Gated:   x_grad = out_grad f'(x) up,  up_grad = out_grad f(x)
// Biased:  x_grad = out_grad f'(x + bias), which is also added into bias_sums
struct BackwardRows {
  const ActivationGradArgs& grad;
  int64_t begin, end;
  float* bias_sums;

  template <class R, Activation kActivation>
  void run(const float* bias) const {
    const ActivationArgs& a = grad.forward;
    const bool gated(a.up);
    float* const sums = bias_sums;
    for (int64_t row = begin; row < end; ++row) {
      const R x(a.x + row * a.stride), up(a.up + row * a.stride), out_grad(a.out + row * a.width);
      const R x_grad(grad.x_grad + row * a.stride), up_grad(grad.up_grad + row * a.stride);
      for_each_vector(a.width, [&](int64_t i, auto lanes) PF_LAMBDA {
        const Vec input = gated ? x.load(i, lanes) : x.load(i, lanes) + load(bias + i);
        const ValueAndSlope f = activate<kActivation>(input);
        const Vec incoming = out_grad.load(i, lanes);
        if (gated) {
          x_grad.store(i, incoming * f.slope * up.load(i, lanes), lanes);
          up_grad.store(i, incoming * f.value, lanes);
        } else {
          x_grad.store(i, incoming * f.slope, lanes);
          store(sums + i, load(sums + i) + incoming * f.slope);
        }
      });
    }
  }
};

bool suits_streaming(const ActivationArgs& a, std::initializer_list<Array> outputs) {
  return a.up && a.up.dtype == DType::kFloat32 && a.rows * a.width >= kMinStreamedFloats &&
         a.width % kLineFloats == 0 && std::all_of(outputs.begin(), outputs.end(), starts_a_line_of_floats);
}

template <class R, class Rows>
void run_typed(Tag<R>, Activation activation, const Rows& rows, const float* bias) {
  with_activation(activation, [&](auto f) { rows.template run<R, f.value>(bias); });
}

// Runs ForwardRows or BackwardRows with the row type and the activation that `a` calls for.
template <class Rows>
void run_rows(const ActivationArgs& a, std::initializer_list<Array> outputs, const Rows& rows) {
  const Scratch bias(a.up ? 0 : round_up(a.width, kLanes));
  if (!a.up) widen_or_fill(a.bias, a.width, bias, 0);
  if (suits_streaming(a, outputs)) {
    run_typed(Tag<StreamedRow>{}, a.activation, rows, bias);
    fence();
  } else {
    with_row_type(a.x, {a.up}, [&](auto type) { run_typed(type, a.activation, rows, bias); });
  }
}

}  // namespace

void activation_forward(const ActivationArgs& a) {
  parallel_rows(a.rows, kExpWork * a.width,
                [&](int64_t begin, int64_t end) { run_rows(a, {a.out}, ForwardRows{a, begin, end}); });
}

void activation_backward(const ActivationGradArgs& grad) {
  const ActivationArgs& a = grad.forward;
  parallel_rows_summed(a.rows, a.width, {grad.bias_grad}, [&](int64_t begin, int64_t end, float* bias_sums) {
    run_rows(a, {grad.x_grad, grad.up_grad}, BackwardRows{grad, begin, end, bias_sums});
  });
}

}  // namespace pf::cpu::PF_TARGET
