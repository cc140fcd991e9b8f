// RMSNorm and LayerNorm. A row comes from memory once; later passes find it in the first-level cache.
// Memory would idle during those, so the last pass asks for the next row.
#pragma once

#include <cmath>

#include "cpu/parallel.h"

namespace pf::cpu::PF_ISA {

struct Moments {
  float mean, inverse_deviation;
};

// The variance is taken around the mean, in a pass of its own: E[x^2] - E[x]^2 would cancel.
template <class R>
PF_INLINE Moments moments_of(R x, int64_t width, bool centred, float eps) {
  const auto around = [&](float mean) PF_LAMBDA {
    const float squares = sum_over(width, [&](int64_t i, auto lanes) PF_LAMBDA {
      const Vec deviation = x.load(i, lanes) - mean;
      return deviation * deviation;
    });
    return Moments{mean, static_cast<float>(1 / std::sqrt(static_cast<double>(squares) / width + eps))};
  };
  if (!centred) return around(0);
  return around(sum_over(width, [&](int64_t i, auto lanes) PF_LAMBDA { return x.load(i, lanes); }) / width);
}

inline void widen_gain(Array weight, float offset, int64_t width, float* gain) {
  widen_or_fill(weight, width, gain, 1);
  if (offset == 0) return;
  for (int64_t i = 0; i < width; i += kLanes) store(gain + i, load(gain + i) + offset);
}

// `inputs` are the rows from which x came.
template <class In, class Out, class... Inputs>
PF_INLINE void normalise_row(const NormArgs& a, In x, const float* gain, const float* bias, Out out,
                             Inputs... inputs) {
  const int64_t width = a.width;
  const Moments m = moments_of(x, width, a.centred, a.eps);
  const auto write_row = [&](auto value) PF_LAMBDA {
    for_each_vector(width, [&](int64_t i, auto lanes) PF_LAMBDA {
      (inputs.prefetch(i, width), ...);
      out.prefetch(i, width);
      out.store(i, value(i, x.load(i, lanes)), lanes);
    });
  };
  if (bias) {
    write_row([&](int64_t i, Vec v)
                  PF_LAMBDA { return (v - m.mean) * m.inverse_deviation * load(gain + i) + load(bias + i); });
  } else {
    write_row([&](int64_t i, Vec v) PF_LAMBDA { return v * m.inverse_deviation * load(gain + i); });
  }
}

inline void run(const NormArgs& a) {
  parallel_rows(a.rows, a.width, [&](int64_t begin, int64_t end) {
    const int64_t padded = round_up(a.width, kLanes);
    const Scratch gain(3 * padded);
    float *const bias = a.centred || a.bias ? gain + padded : nullptr, *const total = gain + 2 * padded;
    widen_gain(a.weight, a.weight_offset, a.width, gain);
    if (bias) widen_or_fill(a.bias, a.width, bias, 0);
    with_row_type(a.x, {a.residual}, [&](auto tag) {
      using R = typename decltype(tag)::Type;
      for (int64_t at = begin * a.width; at < end * a.width; at += a.width) {
        const R x(a.x + at), residual(a.residual + at), sum(a.sum + at), out(a.out + at);
        if (!a.residual) {
          normalise_row(a, x, gain, bias, out, x);
          continue;
        }
        for_each_vector(a.width, [&](int64_t i, auto lanes) PF_LAMBDA {
          const Vec unrounded = x.load(i, lanes) + residual.load(i, lanes);
          store(total + i, unrounded);
          sum.store(i, unrounded, lanes);
        });
        normalise_row(a, Row<float>(floats(total)), gain, bias, out, x, residual);
      }
    });
  });
}

// With n the normalised row and g = out_grad * gain:  x_grad = (g - mean(g) - n mean(g n)) / deviation.
// RMSNorm has no mean(g) term.
inline void run(const NormGradArgs& a) {
  const int64_t padded = round_up(a.width, kLanes);
  const Scratch gain_block(padded);
  const float* const gain = gain_block;
  widen_gain(a.weight, a.weight_offset, a.width, gain_block);
  parallel_rows_summed(
      a.rows, a.width, {a.weight_grad, a.bias_grad}, [&](int64_t begin, int64_t end, float* sums) {
        with_row_type(a.x, {a.residual_grad}, [&](auto tag) {
          using R = typename decltype(tag)::Type;
          const bool has_sum_grad(a.sum_grad), has_residual(a.residual_grad), has_bias(a.bias_grad);
          for (int64_t at = begin * a.width; at < end * a.width; at += a.width) {
            const R x(a.x + at), out_grad(a.out_grad + at), sum_grad(a.sum_grad + at);
            const R x_grad(a.x_grad + at), residual_grad(a.residual_grad + at);
            const Moments m = moments_of(x, a.width, a.centred, a.eps);
            const auto n = [&](int64_t i, auto lanes)
                               PF_LAMBDA { return (x.load(i, lanes) - m.mean) * m.inverse_deviation; };
            const auto g = [&](int64_t i, auto lanes)
                               PF_LAMBDA { return out_grad.load(i, lanes) * load(gain + i); };
            const float mean_g = a.centred ? sum_over(a.width, g) / a.width : 0;
            const float mean_gn = sum_over(a.width, [&](int64_t i, auto lanes)
                                                        PF_LAMBDA { return g(i, lanes) * n(i, lanes); }) /
                                  a.width;
            for_each_vector(a.width, [&](int64_t i, auto lanes) PF_LAMBDA {
              x.prefetch(i, a.width), out_grad.prefetch(i, a.width), x_grad.prefetch(i, a.width);
              const Vec incoming = out_grad.load(i, lanes), normalised = n(i, lanes);
              Vec grad = (g(i, lanes) - mean_g - normalised * mean_gn) * m.inverse_deviation;
              if (has_sum_grad) grad += sum_grad.load(i, lanes);
              x_grad.store(i, grad, lanes);
              if (has_residual) residual_grad.store(i, grad, lanes);
              store(sums + i, load(sums + i) + incoming * normalised);
              if (has_bias) store(sums + padded + i, load(sums + padded + i) + incoming);
            });
          }
        });
      });
}

}  // namespace pf::cpu::PF_ISA
