// SwiGLU, GeGLU and bias + activation, each in one pass.
#pragma once

#include "cpu/math.h"
#include "cpu/parallel.h"

namespace pf::cpu::PF_ISA {

inline bool suits_streaming(const ActivationArgs& a, std::initializer_list<Array> outputs) {
  return a.up && a.up.dtype == DType::kFloat32 && a.rows * a.width >= kMinStreamedFloats &&
         a.width % kLineFloats == 0 && std::all_of(outputs.begin(), outputs.end(), starts_a_line_of_floats);
}

// Calls body(row tag, activation constant, widened bias).
template <class Body>
void with_activation_types(const ActivationArgs& a, std::initializer_list<Array> outputs, Body body) {
  const Scratch bias(a.up ? 0 : round_up(a.width, kLanes));
  if (!a.up) widen_or_fill(a.bias, a.width, bias, 0);
  const auto with_rows = [&](auto tag) {
    with_activation(a.activation,
                    [&](auto activation) { body(tag, activation, static_cast<const float*>(bias)); });
  };
  if (!suits_streaming(a, outputs)) return with_row_type(a.x, {a.up}, with_rows);
  with_rows(Tag<StreamedRow>{});
  fence();
}

inline void run(const ActivationArgs& a) {
  // An exponential costs about as much as streaming three elements.
  parallel_rows(a.rows, 3 * a.width, [&](int64_t begin, int64_t end) {
    with_activation_types(a, {a.out}, [&](auto tag, auto activation, const float* bias) {
      using R = typename decltype(tag)::Type;
      constexpr Activation kActivation = decltype(activation)::value;
      for (int64_t row = begin; row < end; ++row) {
        const R x(a.x + row * a.stride), up(a.up + row * a.stride), out(a.out + row * a.width);
        if (a.up) {
          for_each_vector(a.width, [&](int64_t i, auto lanes) PF_LAMBDA {
            out.store(i, activate<kActivation>(x.load(i, lanes)).value * up.load(i, lanes), lanes);
          });
        } else {
          for_each_vector(a.width, [&](int64_t i, auto lanes) PF_LAMBDA {
            out.store(i, activate<kActivation>(x.load(i, lanes) + load(bias + i)).value, lanes);
          });
        }
      }
    });
  });
}

inline void run(const ActivationGradArgs& grad) {
  const ActivationArgs& a = grad.forward;
  parallel_rows_summed(a.rows, a.width, {grad.bias_grad}, [&](int64_t begin, int64_t end, float* bias_sums) {
    with_activation_types(a, {grad.x_grad, grad.up_grad}, [&](auto tag, auto activation, const float* bias) {
      using R = typename decltype(tag)::Type;
      const bool gated(a.up);
      for (int64_t row = begin; row < end; ++row) {
        const R x(a.x + row * a.stride), up(a.up + row * a.stride), out_grad(a.out + row * a.width);
        const R x_grad(grad.x_grad + row * a.stride), up_grad(grad.up_grad + row * a.stride);
        for_each_vector(a.width, [&](int64_t i, auto lanes) PF_LAMBDA {
          const Sloped f = activate<decltype(activation)::value>(gated ? x.load(i, lanes)
                                                                       : x.load(i, lanes) + load(bias + i));
          const Vec incoming = out_grad.load(i, lanes);
          if (gated) {
            x_grad.store(i, incoming * f.slope * up.load(i, lanes), lanes);
            up_grad.store(i, incoming * f.value, lanes);
          } else {
            x_grad.store(i, incoming * f.slope, lanes);
            store(bias_sums + i, load(bias_sums + i) + incoming * f.slope);
          }
        });
      }
    });
  });
}

}  // namespace pf::cpu::PF_ISA
