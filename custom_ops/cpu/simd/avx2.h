// AVX2 with FMA and F16C. simd.h says what each function does.
#pragma once

#include <immintrin.h>

#define PF_LANES 8
#include "cpu/simd/vector.h"

namespace pf::cpu::PF_TARGET {

PF_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
PF_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
PF_INLINE uint32_t lane_mask(Ints condition) { return _mm256_movemask_ps((__m256)condition); }

// Changes of width. Compilers split the generic forms into half-width steps.
PF_INLINE Bits to_high_halves(Halves h) { return (Bits)_mm256_cvtepu16_epi32((__m128i)h) << 16; }
PF_INLINE Halves high_halves(Bits b) {
  b >>= 16;
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)b),
                                  _mm256_extracti128_si256((__m256i)b, 1));
}
PF_INLINE Ints extend(const int8_t* p) {
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(p)));
}
PF_INLINE Vec from_float16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
PF_INLINE Halves to_float16(Vec x) { return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }
PF_INLINE Halves to_bfloat16(Vec x) { return high_halves(round_high_halves(x)); }
PF_INLINE void store_bytes(int8_t* p, Ints x) {
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  write<int64_t>(p, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}

// A streaming store of so narrow a vector would write a partial line.
PF_INLINE void stream(float* p, Vec x) { write(p, x); }
PF_INLINE void fence() {}

}  // namespace pf::cpu::PF_TARGET
