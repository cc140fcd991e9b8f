// Masks and softmax along a row of scores, for softmax, attention and cross-entropy.
#pragma once

#include "cpu/simd/math.h"
#include "cpu/simd/rows.h"

namespace pf::cpu::PF_TARGET {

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
  if (stride == 0) {
    const float only = bias[0];
    std::fill_n(bias, round_up(length, kLanes), only);
  }
}

// A hidden score is -inf even if it was NaN.
PF_INLINE Vec masked(Vec score, Vec bias) { return bias == -kInfinity ? bias : score + bias; }

// Applies what load_mask gave, over whole vectors.
PF_INLINE void mask_scores(const float* bias, int64_t length, float* scores) {
  for (int64_t i = 0; i < length; i += kLanes) store(scores + i, masked(load(scores + i), load(bias + i)));
}

// Where no score is visible, subtracting 0 keeps every exponential at 0 rather than NaN.
PF_INLINE Vec shift_for(Vec row_max) { return row_max == -kInfinity ? Vec{} : row_max; }

inline float reciprocal_or_zero(float sum) { return sum == 0 ? 0 : 1 / sum; }

// The largest of some scores, and the sum of exp(score - row_max).
struct SoftmaxState {
  float row_max = -kInfinity, sum = 0;
};

// Replaces scores with exp(score - row_max), where row_max is at least `floor`. The row is padded to a
// whole vector.
inline SoftmaxState exponentiate(float* scores, int64_t length, float floor = -kInfinity) {
  Vec lane_max = splat(floor);
  for_each_vector(length, [&](int64_t i, auto lanes) PF_LAMBDA {
    lane_max = max(fill_tail(load(scores + i), lanes, -kInfinity), lane_max);
  });
  const float row_max = max_of(lane_max);
  const Vec shift = shift_for(splat(row_max));
  const float sum = sum_over(length, [&](int64_t i, auto lanes) PF_LAMBDA {
    const Vec weight = exp_no_overflow(fill_tail(load(scores + i), lanes, -kInfinity) - shift);
    store(scores + i, weight);
    return weight;
  });
  return {row_max, sum};
}

// The factor that restates sums taken under `old_max` under the larger `new_max`.
PF_INLINE Vec rescaling(Vec old_max, Vec new_max) { return exp_no_overflow(old_max - shift_for(new_max)); }
inline float rescaling(float old_max, float new_max) { return rescaling(splat(old_max), splat(new_max))[0]; }

}  // namespace pf::cpu::PF_TARGET
