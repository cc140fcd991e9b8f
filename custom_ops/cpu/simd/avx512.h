// AVX-512 F, BW, DQ and VL. simd.h says what each function does.
#pragma once

#include <immintrin.h>

#define PF_LANES 16
#include "cpu/runtime/feature_set.h"
#include "cpu/simd/vector.h"

namespace pf::cpu::PF_TARGET {

PF_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
PF_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
PF_INLINE uint32_t lane_mask(Ints condition) { return _mm512_movepi32_mask((__m512i)condition); }

// Changes of width. Compilers split the generic forms into half-width steps.
PF_INLINE Bits to_high_halves(Halves h) {
  return (Bits)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)(lane_numbers() << 16),
                                              _mm512_castsi256_si512((__m256i)h));
}
PF_INLINE Halves high_halves(Bits b) {
  const __m512i odd_words = (__m512i)(lane_numbers() * 0x40004 + 0x30001);
  const __m512i gathered = _mm512_maskz_permutexvar_epi16(-1, odd_words, (__m512i)b);
  return read<Halves>(&gathered);
}
PF_INLINE Ints extend(const int8_t* p) { return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(p)); }
PF_INLINE Vec from_float16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
PF_INLINE Halves to_float16(Vec x) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
}
PF_INLINE void store_bytes(int8_t* p, Ints x) { write(p, _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)x)); }

PF_INLINE Halves to_bfloat16(Vec x) {
#if __has_include(<avx512bf16intrin.h>)
  // One instruction for the seven below, where the processor has it. It makes subnormals 0.
  if (has_all(cpu_features, kAvx512Bf16)) {
    Halves rounded;
    // Volatile, so that the compiler never moves it ahead of the test.
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
    return rounded;
  }
#endif
  return high_halves(round_high_halves(x));
}

PF_INLINE void stream(float* p, Vec x) { _mm512_stream_ps(p, x); }
PF_INLINE void fence() { _mm_sfence(); }

}  // namespace pf::cpu::PF_TARGET
