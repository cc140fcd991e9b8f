// RMSNorm and LayerNorm. A row comes from memory once; later passes find it in the first-level cache.
// Memory would idle during those, so the last pass asks for the next row.
#include "api/norm.h"

#include <cmath>

#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"

namespace pf::cpu::PF_TARGET {
namespace {

struct Moments {
  float mean, inverse_deviation;

  PF_INLINE Vec normalise(Vec x) const { return (x - mean) * inverse_deviation; }
};

// The variance is taken around the mean, in a pass of its own: E[x^2] - E[x]^2 would cancel.
template <class R>
PF_INLINE Moments moments_around(float mean, R x, int64_t width, float eps) {
  const float squares = sum_over(width, [&](int64_t i, auto lanes) PF_LAMBDA {
    const Vec deviation = x.load(i, lanes) - mean;
    return deviation * deviation;
  });
  const double variance = static_cast<double>(squares) / width;
  return {mean, static_cast<float>(1 / std::sqrt(variance + eps))};
}

template <class R>
PF_INLINE Moments moments_of(R x, int64_t width, bool centred, float eps) {
  if (!centred) return moments_around(0, x, width, eps);
  const float sum = sum_over(width, [&](int64_t i, auto lanes) PF_LAMBDA { return x.load(i, lanes); });
  return moments_around(sum / width, x, width, eps);
}

// gain = weight + offset, as padded floats
void widen_gain(Array weight, float offset, int64_t width, float* gain) {
  widen_or_fill(weight, width, gain, 1);
  if (offset == 0) return;
  for (int64_t i = 0; i < width; i += kLanes) store(gain + i, load(gain + i) + offset);
}

// Asks for vector i of the row that follows each of `rows`.
template <class... Rows>
PF_INLINE void prefetch_next_rows(int64_t i, int64_t width, Rows... rows) {
  (rows.prefetch(i, width), ...);
}

// `bias` is null only where the mean is 0. `sources` are the rows from which x came.
template <class In, class Out, class... Sources>
PF_INLINE void normalise_row(const NormArgs& a, In x, const float* gain, const float* bias, Out out,
                             Sources... sources) {
  const int64_t width = a.width;
  const Moments moments = moments_of(x, width, a.centred, a.eps);
  if (bias) {
    for_each_vector(width, [&](int64_t i, auto lanes) PF_LAMBDA {
      prefetch_next_rows(i, width, sources..., out);
      out.store(i, moments.normalise(x.load(i, lanes)) * load(gain + i) + load(bias + i), lanes);
    });
  } else {
    for_each_vector(width, [&](int64_t i, auto lanes) PF_LAMBDA {
      prefetch_next_rows(i, width, sources..., out);
      out.store(i, x.load(i, lanes) * moments.inverse_deviation * load(gain + i), lanes);
    });
  }
}

template <class R>
void forward_rows(Tag<R>, const NormArgs& a, int64_t begin, int64_t end) {
  const int64_t width = a.width, padded = round_up(width, kLanes);
  const Scratch scratch(3 * padded);
  float* const gain = scratch;
  float* const bias = a.centred || a.bias ? scratch + padded : nullptr;
  float* const unrounded_sum = scratch + 2 * padded;
  widen_gain(a.weight, a.weight_offset, width, gain);
  if (bias) widen_or_fill(a.bias, width, bias, 0);

  for (int64_t at = begin * width; at < end * width; at += width) {
    const R x(a.x + at), out(a.out + at);
    if (!a.residual) {
      normalise_row(a, x, gain, bias, out, x);
      continue;
    }
    const R residual(a.residual + at), sum(a.sum + at);
    for_each_vector(width, [&](int64_t i, auto lanes) PF_LAMBDA {
      const Vec total = x.load(i, lanes) + residual.load(i, lanes);
      store(unrounded_sum + i, total);
      sum.store(i, total, lanes);
    });
    normalise_row(a, Row<float>(floats(unrounded_sum)), gain, bias, out, x, residual);
  }
}

// With n the normalised row and g = out_grad * gain:  x_grad = (g - mean(g) - n mean(g n)) / deviation.
// RMSNorm has no mean(g) term. `sums` is two padded rows, for the weight's and the bias's gradients.
template <class R>
void backward_rows(Tag<R>, const NormGradArgs& a, const float* gain, int64_t begin, int64_t end,
                   float* sums) {
  const int64_t width = a.width;
  float* const weight_sums = sums;
  float* const bias_sums = sums + round_up(width, kLanes);
  const bool has_sum_grad(a.sum_grad), has_residual(a.residual_grad), has_bias(a.bias_grad);

  for (int64_t at = begin * width; at < end * width; at += width) {
    const R x(a.x + at), out_grad(a.out_grad + at), sum_grad(a.sum_grad + at);
    const R x_grad(a.x_grad + at), residual_grad(a.residual_grad + at);
    const Moments moments = moments_of(x, width, a.centred, a.eps);

    float sum_g = 0;
    if (a.centred) {
      sum_g = sum_over(
          width, [&](int64_t i, auto lanes) PF_LAMBDA { return out_grad.load(i, lanes) * load(gain + i); });
    }
    const float sum_gn = sum_over(width, [&](int64_t i, auto lanes) PF_LAMBDA {
      const Vec g = out_grad.load(i, lanes) * load(gain + i);
      return g * moments.normalise(x.load(i, lanes));
    });
    const float mean_g = sum_g / width, mean_gn = sum_gn / width;

    for_each_vector(width, [&](int64_t i, auto lanes) PF_LAMBDA {
      prefetch_next_rows(i, width, x, out_grad, x_grad);
      const Vec incoming = out_grad.load(i, lanes);
      const Vec n = moments.normalise(x.load(i, lanes));
      const Vec g = incoming * load(gain + i);
      Vec grad = (g - mean_g - n * mean_gn) * moments.inverse_deviation;
      if (has_sum_grad) grad += sum_grad.load(i, lanes);
      x_grad.store(i, grad, lanes);
      if (has_residual) residual_grad.store(i, grad, lanes);
      store(weight_sums + i, load(weight_sums + i) + incoming * n);
      if (has_bias) store(bias_sums + i, load(bias_sums + i) + incoming);
    });
  }
}

void forward_task(const NormArgs& a, int64_t begin, int64_t end) {
  with_row_type(a.x, {a.residual}, [&](auto type) { forward_rows(type, a, begin, end); });
}

void backward_task(const NormGradArgs& a, const float* gain, int64_t begin, int64_t end, float* sums) {
  with_row_type(a.x, {a.residual_grad}, [&](auto type) { backward_rows(type, a, gain, begin, end, sums); });
}

}  // namespace

void norm_forward(const NormArgs& a) {
  parallel_rows(a.rows, a.width, [&](int64_t begin, int64_t end) { forward_task(a, begin, end); });
}

void norm_backward(const NormGradArgs& a) {
  const Scratch gain(round_up(a.width, kLanes));
  widen_gain(a.weight, a.weight_offset, a.width, gain);
  parallel_rows_summed(
      a.rows, a.width, {a.weight_grad, a.bias_grad},
      [&](int64_t begin, int64_t end, float* sums) { backward_task(a, gain, begin, end, sums); });
}

}  // namespace pf::cpu::PF_TARGET
