// Any architecture, through the compiler's generic vectors. simd.h says what each function does.
#pragma once

#ifndef PF_LANES
#define PF_LANES 4
#endif
#include "cpu/simd/vector.h"

namespace pf::cpu::PF_TARGET {

PF_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
PF_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
PF_INLINE uint32_t lane_mask(Ints condition) {
  uint32_t mask = 0;
  PF_UNROLL for (int i = 0; i < kLanes; ++i) mask |= condition[i] & 1u << i;
  return mask;
}

PF_INLINE Bits to_high_halves(Halves h) { return __builtin_convertvector(h, Bits) << 16; }
PF_INLINE Halves high_halves(Bits b) { return __builtin_convertvector(b >> 16, Halves); }
PF_INLINE Ints extend(const int8_t* p) { return __builtin_convertvector(read<Bytes>(p), Ints); }
PF_INLINE void store_bytes(int8_t* p, Ints x) { write(p, __builtin_convertvector(x, Bytes)); }
PF_INLINE Halves to_bfloat16(Vec x) { return high_halves(round_high_halves(x)); }

PF_INLINE Vec from_float16(Halves h) {
  const Bits bits = __builtin_convertvector(h, Bits), magnitude = bits & 0x7fff;
  const Bits normal = (magnitude << 13) + (112 << 23);
  const Bits subnormal = (Bits)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Bits finite = magnitude < 0x400 ? subnormal : normal;
  return (Vec)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

PF_INLINE Halves to_float16(Vec x) {
  const Bits magnitude = (Bits)abs(x);
  const Bits normal = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)(abs(x) + 0.5f) - 0x3f000000;  // at 0.5, a float's last bit is 2^-24
  const Bits finite = abs(x) < 0x1p-14f ? subnormal : normal;
  const Bits special = x != x ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  return __builtin_convertvector((abs(x) < 65520.f ? finite : special) | ((Bits)x >> 16 & 0x8000), Halves);
}

// A streaming store of so narrow a vector would write a partial line.
PF_INLINE void stream(float* p, Vec x) { write(p, x); }
PF_INLINE void fence() {}

}  // namespace pf::cpu::PF_TARGET
