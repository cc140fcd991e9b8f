// SwiGLU and GeGLU: one vector of each tensor a thread.
#pragma once

#include "api/activation.h"
#include "cuda/access.h"

namespace pf::cuda {

// A function's value and slope. The forward kernel drops the slope, and the compiler its arithmetic.
struct Sloped {
  float value, slope;
};

// x * sigmoid(u), given u and du/dx. The fast exponential loses precision only where the sigmoid is flat.
PF_DEVICE Sloped sigmoid_weighted(float x, float u, float u_slope) {
  const float s = __fdividef(1, 1 + __expf(-u));
  return {x * s, s + x * (s * (1 - s)) * u_slope};
}

template <Activation kActivation>
PF_DEVICE Sloped activate(float x) {
  if constexpr (kActivation == Activation::kSilu) {
    return sigmoid_weighted(x, x, 1);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // (1 + tanh u) / 2 = sigmoid(2u)
    return sigmoid_weighted(x, x * (kLinear + kCubic * (x * x)), kLinear + 3 * kCubic * (x * x));
  } else {
    const float cdf = 0.5f + 0.5f * erff(x * 0.70710678f);
    return {x * cdf, cdf + x * __expf(-0.5f * x * x) * 0.39894228f};
  }
}

// Backward, `a.out` holds the incoming gradient.
template <class Access, Activation kActivation, bool kBackward>
__global__ void __launch_bounds__(kBlock) gated_kernel(ActivationArgs a, Array x_grad, Array up_grad) {
  constexpr int kLanes = Access::kLanes;
  const int64_t flat = (int64_t{blockIdx.x} * kBlock + threadIdx.x) * kLanes;
  if (flat >= a.rows * a.width) return;
  const int64_t at = a.stride == a.width ? flat : flat + flat / a.width * (a.stride - a.width);
  auto x = Access::widen(Access::load(a.x, at)), up = Access::widen(Access::load(a.up, at));
  if constexpr (kBackward) {
    const auto incoming = Access::widen(Access::load(a.out, flat));
    PF_UNROLL for (int i = 0; i < kLanes; ++i) {
      const Sloped f = activate<kActivation>(x[i]);
      x[i] = incoming[i] * f.slope * up[i], up[i] = incoming[i] * f.value;
    }
    Access::store(x_grad, at, Access::narrow(x));
    Access::store(up_grad, at, Access::narrow(up));
  } else {
    PF_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = activate<kActivation>(x[i]).value * up[i];
    Access::store(a.out, flat, Access::narrow(x));
  }
}

template <bool kBackward>
Failure launch_gated(const ActivationArgs& a, Array x_grad, Array up_grad, void* stream) {
  constexpr Failure kOnlyGated = "there are CUDA kernels for SwiGLU and GeGLU, and for no other activation";
  if (a.rows * a.width == 0) return nullptr;
  if (!a.up) return kOnlyGated;
  const bool vectors = fits_vectors(lanes_of(a.x.dtype), a.x.dtype, {a.x, a.up, a.out, x_grad, up_grad}, {},
                                    {a.width, a.stride});
  return with_access(vectors, a.x.dtype, [&](auto access) {
    using Access = decltype(access);
    const auto kernel =
        a.activation == Activation::kSilu       ? gated_kernel<Access, Activation::kSilu, kBackward>
        : a.activation == Activation::kGeluTanh ? gated_kernel<Access, Activation::kGeluTanh, kBackward>
        : a.activation == Activation::kGelu     ? gated_kernel<Access, Activation::kGelu, kBackward>
                                                : nullptr;
    const int64_t blocks = ceil_div(a.rows * a.width, kBlock * Access::kLanes);
    return kernel ? launch(kernel, blocks, dim3(kBlock), stream, a, x_grad, up_grad) : kOnlyGated;
  });
}

inline Failure activation_forward(const ActivationArgs& a, void* stream) {
  return launch_gated<false>(a, {}, {}, stream);
}

inline Failure activation_backward(const ActivationGradArgs& a, void* stream) {
  return launch_gated<true>(a.forward, a.x_grad, a.up_grad, stream);
}

}  // namespace pf::cuda
