// Masks and softmax along a row of scores.
#pragma once

#include "cpu/math.h"
#include "cpu/parallel.h"

namespace pf::cpu::PF_ISA {

// A run of a mask as additive floats, padded to a whole vector. With stride 0, one entry serves all.
inline void load_mask(Array mask, int64_t stride, int64_t length, float* bias) {
  const int64_t stored = stride ? length : 1;
  if (mask.dtype == DType::kBool) {
    const Row<int8_t> keep(mask);
    for_each_vector(stored, [&](int64_t i, auto lanes) PF_LAMBDA {
      store(bias + i, keep.load(i, lanes) == 0 ? splat(-kInfinity) : Vec{});
    });
  } else {
    widen(mask, stored, bias);
  }
  if (!stride) std::fill(bias, bias + round_up(length, kLanes), +bias[0]);
}

// A hidden score is -inf even if it was NaN.
PF_INLINE Vec masked(Vec score, Vec bias) { return bias == -kInfinity ? bias : score + bias; }

// Where no score is visible, subtracting 0 keeps every exponential at 0 rather than NaN.
PF_INLINE Vec shift_for(Vec peak) { return peak == -kInfinity ? Vec{} : peak; }

inline float reciprocal_or_zero(float sum) { return sum == 0 ? 0 : 1 / sum; }

// The largest of some scores, and the sum of exp(score - largest).
struct Normaliser {
  float peak = -kInfinity, sum = 0;
};

// Replaces scores with exp(score - peak), where the peak is at least `floor`. The row is padded to a
// whole vector.
inline Normaliser exponentiate(float* scores, int64_t length, float floor = -kInfinity) {
  Vec peaks = splat(floor);
  for_each_vector(length, [&](int64_t i, auto lanes) PF_LAMBDA {
    peaks = max(fill_tail(load(scores + i), lanes, -kInfinity), peaks);
  });
  const float peak = max_of(peaks);
  const Vec shift = shift_for(splat(peak));
  return {peak, sum_over(length, [&](int64_t i, auto lanes) PF_LAMBDA {
            const Vec weight = exp_no_overflow(fill_tail(load(scores + i), lanes, -kInfinity) - shift);
            store(scores + i, weight);
            return weight;
          })};
}

// The factor that restates sums taken under `old_peak` under the larger `peak`.
PF_INLINE Vec rescaling(Vec old_peak, Vec peak) { return exp_no_overflow(old_peak - shift_for(peak)); }
inline float rescaling(float old_peak, float peak) { return rescaling(splat(old_peak), splat(peak))[0]; }

inline void run(const SoftmaxArgs& a) {
  const int last = a.rank - 1;
  const int64_t width = a.shape[last], padded = round_up(width, kLanes);
  int64_t rows = 1;
  for (int axis = 0; axis < last; ++axis) rows *= a.shape[axis];
  parallel_rows(rows, 3 * width, [&](int64_t begin, int64_t end) {
    const FlushSubnormals flush;
    const Scratch scores(padded), bias(padded);
    for (int64_t row = begin; row < end; ++row) {
      widen(a.x + row * width, width, scores, a.scale);
      if (a.mask) {
        int64_t at = 0;
        for (int64_t axis = last - 1, rest = row; axis >= 0; rest /= a.shape[axis--])
          at += rest % a.shape[axis] * a.mask_strides[axis];
        load_mask(a.mask + at, a.mask_strides[last], width, bias);
        for (int64_t i = 0; i < width; i += kLanes)
          store(scores + i, masked(load(scores + i), load(bias + i)));
      }
      narrow(scores, width, a.out + row * width, reciprocal_or_zero(exponentiate(scores, width).sum));
    }
  });
}

}  // namespace pf::cpu::PF_ISA
