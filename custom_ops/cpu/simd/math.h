// The exponential and the activations, to about one float32 ulp. The polynomials are minimax fits.
#pragma once

#include <type_traits>

#include "api/activation.h"
#include "cpu/simd/simd.h"

namespace pf::cpu::PF_TARGET {

// c0 + c1 x + c2 x^2 + ..., by Horner's rule.
PF_INLINE Vec polynomial(Vec x, float c0, float c1) { return c0 + x * c1; }
template <class... Higher>
PF_INLINE Vec polynomial(Vec x, float c0, float c1, float c2, Higher... higher) {
  return c0 + x * polynomial(x, c1, c2, higher...);
}

// e^x = 2^n * 2^f, with n = round(x log2 e) and |f| <= 1/2. Needs x <= 89. It is exactly 0 below -87.7.
// `coefficients` give 2^f.
template <class... Floats>
PF_INLINE Vec exp_by_polynomial(Vec x, Floats... coefficients) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves n + 127 in the lowest bits
  x = max(splat(-88), x);
  const Vec rounded = x * kLog2E + kRounder;
  const Vec f = x * kLog2E - (rounded - kRounder);
  return polynomial(f, 1, coefficients...) * (Vec)((Bits)rounded << 23);
}

PF_INLINE Vec exp_no_overflow(Vec x) {
  return exp_by_polynomial(x, 0.693146978f, 0.24022242f, 0.0555073376f, 0.009671518f, 0.00132647425f);
}

// Within 1.1e-4, for a result that is rounded to bfloat16.
PF_INLINE Vec rough_exp(Vec x) { return exp_by_polynomial(x, 0.69328293f, 0.24221097f, 0.05500893f); }

// The series keeps the relative precision that 2 sigmoid(2x) - 1 loses near 0.
PF_INLINE Vec tanh(Vec x) {
  const Vec s = x * x;
  const Vec series = x + x * s *
                             polynomial(s, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835, -1382.f / 155925,
                                        21844.f / 6081075);
  const Vec small = exp_no_overflow(-2 * abs(x));
  const Vec magnitude = (1 - small) / (1 + small);
  return s < 0.16f ? series : x < 0 ? -magnitude : magnitude;
}

// A function's value and slope. Forward kernels drop the slope, and the compiler its arithmetic.
struct ValueAndSlope {
  Vec value, slope;
};

// x * sigmoid(u), given u and du/dx
PF_INLINE ValueAndSlope sigmoid_weighted(Vec x, Vec u, Vec u_slope) {
  const Vec denominator = 1 + exp_no_overflow(min(splat(89), -u));
  const Vec s = 1 / denominator;
  return {x / denominator, s + x * (s * (1 - s)) * u_slope};
}

template <Activation kActivation>
PF_INLINE ValueAndSlope activate(Vec x) {
  if constexpr (kActivation == Activation::kSilu) {
    return sigmoid_weighted(x, x, splat(1));
  } else if constexpr (kActivation == Activation::kQuickGelu) {
    return sigmoid_weighted(x, 1.702f * x, splat(1.702f));
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // (1 + tanh u) / 2 = sigmoid(2u)
    return sigmoid_weighted(x, x * (kLinear + kCubic * (x * x)), kLinear + 3 * kCubic * (x * x));
  } else if constexpr (kActivation == Activation::kGelu) {
    // The normal distribution's tail is exp(-x^2 / 2) times a polynomial in t.
    const Vec t = 1 / (1 + 0.3f * abs(x));
    const Vec bell = exp_no_overflow(-0.5f * x * x);
    const Vec tail = bell * t *
                     polynomial(t, 0.119623266f, 0.120845475f, 0.0993474585f, 0.130415377f, -0.0571653792f,
                                0.210116292f, -0.159377126f, 0.0361945805f);
    const Vec cdf = x < 0 ? tail : 1 - tail;
    return {x * cdf, cdf + x * bell * 0.39894228f};
  } else if constexpr (kActivation == Activation::kRelu) {
    return {max(Vec{}, x), x <= 0 ? Vec{} : splat(1)};
  } else {
    return {x, splat(1)};
  }
}

// Calls body(constant), where constant.value is the activation.
template <class Body>
PF_INLINE void with_activation(Activation activation, Body body) {
  switch (activation) {
    case Activation::kIdentity:
      return body(std::integral_constant<Activation, Activation::kIdentity>{});
    case Activation::kGelu:
      return body(std::integral_constant<Activation, Activation::kGelu>{});
    case Activation::kGeluTanh:
      return body(std::integral_constant<Activation, Activation::kGeluTanh>{});
    case Activation::kQuickGelu:
      return body(std::integral_constant<Activation, Activation::kQuickGelu>{});
    case Activation::kSilu:
      return body(std::integral_constant<Activation, Activation::kSilu>{});
    case Activation::kRelu:
      return body(std::integral_constant<Activation, Activation::kRelu>{});
  }
}

}  // namespace pf::cpu::PF_TARGET
