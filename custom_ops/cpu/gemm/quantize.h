// Floats to int8, for weights and for activations.
#pragma once

#include "cpu/gemm/format.h"

namespace pf::cpu::PF_TARGET {

// To nearest even, for magnitudes below 2^22.
PF_INLINE Ints round_to_ints(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it rounds to an integer, and leaves that in the lowest bits
  return (Ints)(x + kRounder) - (Ints)splat(kRounder);
}

// Writes the columns' scales, max |column| / 127. This and `quantize_weights` divide: a reciprocal would
// change the last bit.
inline void store_column_scales(const WeightColumns& from, const Matrix& packed) {
  float* const scales = const_cast<float*>(packed.scales) + from.column;
  for (int64_t n = 0; n < from.columns; ++n) scales[n] = from.max_abs[n] / 127;
}

// What to divide the vector of columns at n by. A column of zeros rounds to zeros.
PF_INLINE Vec column_divisors(const WeightColumns& from, int64_t n) {
  const Vec scale = load(from.max_abs + n) / 127;
  return scale == 0 ? splat(1) : scale;
}

// A subnormal scale is coarse enough to put the quotient past 127. A quotient that is NaN gives 0.
PF_INLINE Ints quantize_weights(Vec x, Vec divisor) {
  const Vec quotient = x / divisor;
  return quotient == quotient ? round_to_ints(min(splat(127), max(splat(-127), quotient))) : Ints{};
}

// Four vectors of int8 values as a unit's words of B: each + 128, the first in the lowest byte.
PF_INLINE Bits to_unsigned_words(const Ints (&values)[4]) {
  Bits words = {};
  PF_UNROLL for (int i = 0; i < 4; ++i) words |= (Bits)(values[i] + 128) << 8 * i;
  return words;
}

// Two vectors, rounded to nearest even, as a unit's words of bfloat16.
PF_INLINE Bits to_bfloat16_words(Vec first, Vec second) {
  const auto rounded = [](Vec x) PF_LAMBDA { return x == x ? round_high_halves(x) : Bits{} + 0x7fff0000; };
  return rounded(first) >> 16 | (rounded(second) & 0xffff0000);
}

}  // namespace pf::cpu::PF_TARGET
