// RMSNorm times the SiLU of a gate. A row is one head, so it stays in the first-level cache between passes.
#include "api/gated_norm.h"

#include <cmath>

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/simd/math.h"

namespace pf::cpu::PF_TARGET {
namespace {

template <class R>
PF_INLINE float inverse_rms(R x, const GatedNormArgs& a) {
  const float squares =
      sum_over(a.width, [&](int64_t i, auto lanes) PF_LAMBDA { return x.load(i, lanes) * x.load(i, lanes); });
  return 1 / std::sqrt(squares / a.width + a.eps);
}

template <class R>
void forward_rows(Tag<R>, const GatedNormArgs& a, const float* gain, int64_t begin, int64_t end) {
  for (int64_t at = begin * a.width; at < end * a.width; at += a.width) {
    const R x(a.x + at), gate(a.gate + at), out(a.out + at);
    const float inverse = inverse_rms(x, a);
    for_each_vector(a.width, [&](int64_t i, auto lanes) PF_LAMBDA {
      const Vec silu = activate<Activation::kSilu>(gate.load(i, lanes)).value;
      out.store(i, x.load(i, lanes) * inverse * load(gain + i) * silu, lanes);
    });
  }
}

// With n the normalised row and h = out_grad * gain * silu(gate):  x_grad = (h - n mean(h n)) / rms.
template <class R>
void backward_rows(Tag<R>, const GatedNormGradArgs& grad, const float* gain, int64_t begin, int64_t end,
                   float* weight_sums) {
  const GatedNormArgs& a = grad.forward;
  const Scratch h(round_up(a.width, kLanes));
  for (int64_t at = begin * a.width; at < end * a.width; at += a.width) {
    const R x(a.x + at), gate(a.gate + at), out_grad(a.out + at);
    const R x_grad(grad.x_grad + at), gate_grad(grad.gate_grad + at);
    const float inverse = inverse_rms(x, a);
    Vec h_dot_n{};
    for_each_vector(a.width, [&](int64_t i, auto lanes) PF_LAMBDA {
      const ValueAndSlope silu = activate<Activation::kSilu>(gate.load(i, lanes));
      const Vec incoming = out_grad.load(i, lanes), n = x.load(i, lanes) * inverse;
      gate_grad.store(i, incoming * n * load(gain + i) * silu.slope, lanes);
      store(weight_sums + i, load(weight_sums + i) + incoming * n * silu.value);
      store(h + i, incoming * load(gain + i) * silu.value);
      h_dot_n += load(h + i) * n;
    });
    const float along_x = sum_of(h_dot_n) / a.width * inverse;
    for_each_vector(a.width, [&](int64_t i, auto lanes) PF_LAMBDA {
      x_grad.store(i, (load(h + i) - x.load(i, lanes) * along_x) * inverse, lanes);
    });
  }
}

}  // namespace

void gated_norm_forward(const GatedNormArgs& a) {
  const Scratch gain(round_up(a.width, kLanes));
  widen_or_fill(a.weight, a.width, gain, 1);
  parallel_rows(a.rows, kExpWork * a.width, [&](int64_t begin, int64_t end) {
    with_row_type(a.x, {a.gate}, [&](auto type) { forward_rows(type, a, gain, begin, end); });
  });
}

void gated_norm_backward(const GatedNormGradArgs& grad) {
  const GatedNormArgs& a = grad.forward;
  const Scratch gain(round_up(a.width, kLanes));
  widen_or_fill(a.weight, a.width, gain, 1);
  parallel_rows_summed(a.rows, a.width, {grad.weight_grad}, [&](int64_t begin, int64_t end, float* sums) {
    with_row_type(a.x, {a.gate}, [&](auto type) { backward_rows(type, grad, gain, begin, end, sums); });
  });
}

}  // namespace pf::cpu::PF_TARGET
