// One vector type for every instruction set. Intrinsics appear in this folder and nowhere else.
//
// An architecture's header provides:
//   max, min                        where either operand is NaN, they give the second
//   lane_mask                       bit i says whether a comparison holds in lane i
//   to_high_halves, high_halves     16 bits into the top of each 32-bit lane, and back
//   extend, store_bytes             int8 in memory to int32, and back for values that fit
//   from_float16, to_float16        rounding to nearest even
//   to_bfloat16                     likewise; it may make subnormals 0
//   stream, fence                   a store past the caches, to an aligned address, that does not first read
//                                   the line; and the end of a run of them
#pragma once

// Defining PF_LANES runs a wider build's tiling on a narrower processor.
#if defined(__AVX512F__) && !defined(PF_LANES)
#include "cpu/simd/avx512.h"
#elif defined(__AVX2__) && !defined(PF_LANES)
#include "cpu/simd/avx2.h"
#else
#include "cpu/simd/portable.h"
#endif

namespace pf::cpu::PF_TARGET {

// Loads widen to float32; stores round to nearest even.
PF_INLINE Vec load(const float* p) { return read<Vec>(p); }
PF_INLINE Vec load(const BFloat16* p) { return (Vec)to_high_halves(read<Halves>(p)); }
PF_INLINE Vec load(const Float16* p) { return from_float16(read<Halves>(p)); }
PF_INLINE Vec load(const int8_t* p) { return __builtin_convertvector(extend(p), Vec); }

PF_INLINE void store(float* p, Vec x) { write(p, x); }
PF_INLINE void store(Float16* p, Vec x) { write(p, to_float16(x)); }
PF_INLINE void store(BFloat16* p, Vec x) { write(p, to_bfloat16(x)); }

// For stored weights: the same bits on every processor. Subnormals stay, and a NaN need not be quiet.
template <class T>
PF_INLINE void store_exactly(T* p, Vec x) {
  store(p, x);
}
PF_INLINE void store_exactly(BFloat16* p, Vec x) {
  const Bits nan = Bits{} + 0x7fff0000;
  write(p, high_halves(x == x ? round_high_halves(x) : nan));
}

// Lanes of a are numbered from 0 and lanes of b from kLanes.
template <int... lane>
PF_INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, lane...);
#else
  return __builtin_shuffle(a, b, Ints{lane...});
#endif
}

// Lane i takes lane i ^ kDistance.
template <int kDistance, size_t... i>
PF_INLINE Vec swap_lanes(Vec x, std::index_sequence<i...>) {
  return shuffle<(i ^ kDistance)...>(x, x);
}

// Transposes each 2 x 2 arrangement of kDistance-lane blocks in the rows a and b.
template <int kDistance, size_t... i>
PF_INLINE void exchange(Vec& a, Vec& b, std::index_sequence<i...>) {
  const Vec first = shuffle<(i & kDistance ? kLanes + i - kDistance : i)...>(a, b);
  b = shuffle<(i & kDistance ? kLanes + i : i + kDistance)...>(a, b);
  a = first;
}

template <int kDistance = 1>
PF_INLINE void transpose(Vec (&rows)[kLanes]) {
  PF_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kDistance)) exchange<kDistance>(rows[i], rows[i | kDistance], AllLanes{});
  }
  if constexpr (2 * kDistance < kLanes) transpose<2 * kDistance>(rows);
}

// Lane i is the sum of the lanes of rows[i], which are overwritten.
template <int kDistance = kLanes / 2>
PF_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  PF_UNROLL for (int i = 0; i < kDistance; ++i) {
    exchange<kDistance>(rows[i], rows[i + kDistance], AllLanes{});
    rows[i] += rows[i + kDistance];
  }
  if constexpr (kDistance > 1) return sum_each<kDistance / 2>(rows);
  return rows[0];
}

template <int kDistance = kLanes / 2>
PF_INLINE float sum_of(Vec x) {
  x += swap_lanes<kDistance>(x, AllLanes{});
  if constexpr (kDistance > 1) return sum_of<kDistance / 2>(x);
  return x[0];
}

template <int kDistance = kLanes / 2>
PF_INLINE float max_of(Vec x) {
  x = max(x, swap_lanes<kDistance>(x, AllLanes{}));
  if constexpr (kDistance > 1) return max_of<kDistance / 2>(x);
  return x[0];
}

PF_INLINE bool any(Ints condition) { return lane_mask(condition) != 0; }

}  // namespace pf::cpu::PF_TARGET
