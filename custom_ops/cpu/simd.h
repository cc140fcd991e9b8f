// One vector type for every instruction set. Intrinsics appear in this file and nowhere else.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#define PF_INLINE inline __attribute__((always_inline))
#define PF_LAMBDA __attribute__((always_inline))
#define PF_UNROLL _Pragma("GCC unroll 32")

// Tests set PF_LANES, to run a wider build's tiling on a narrower processor.
#ifndef PF_LANES
#if defined(__AVX512F__)
#define PF_LANES 16
#define PF_AVX512
#elif defined(__AVX2__)
#define PF_LANES 8
#define PF_AVX2
#else
#define PF_LANES 4
#endif
#endif

namespace pf::cpu::PF_ISA {

constexpr int kLanes = PF_LANES;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using AllLanes = std::make_index_sequence<kLanes>;

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class V>
PF_INLINE V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
PF_INLINE void write(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

PF_INLINE Vec splat(float x) { return x - Vec{}; }

template <size_t... i>
PF_INLINE Ints lane_numbers(std::index_sequence<i...>) {
  return Ints{int32_t{i}...};
}
PF_INLINE Ints lane_numbers() { return lane_numbers(AllLanes{}); }

// Where either is NaN, max and min give b.
#if defined(PF_AVX512)
PF_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
PF_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(PF_AVX2)
PF_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
PF_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
PF_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
PF_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

PF_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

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

PF_INLINE bool any(Ints condition) { return sum_of(condition ? splat(1) : Vec{}) != 0; }

// Changes of width. Compilers split the generic forms into half-width steps.
#if defined(PF_AVX512)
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
#elif defined(PF_AVX2)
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
#else
PF_INLINE Bits to_high_halves(Halves h) { return __builtin_convertvector(h, Bits) << 16; }
PF_INLINE Halves high_halves(Bits b) { return __builtin_convertvector(b >> 16, Halves); }
PF_INLINE Ints extend(const int8_t* p) { return __builtin_convertvector(read<Bytes>(p), Ints); }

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
#endif

// Loads widen to float32; stores round to nearest even.
PF_INLINE Vec load(const float* p) { return read<Vec>(p); }
PF_INLINE Vec load(const BFloat16* p) { return (Vec)to_high_halves(read<Halves>(p)); }
PF_INLINE Vec load(const Float16* p) { return from_float16(read<Halves>(p)); }
PF_INLINE Vec load(const int8_t* p) { return __builtin_convertvector(extend(p), Vec); }

PF_INLINE void store(float* p, Vec x) { write(p, x); }
PF_INLINE void store(Float16* p, Vec x) { write(p, to_float16(x)); }
PF_INLINE void store(BFloat16* p, Vec x) {
#if defined(PF_AVX512) && __has_include(<avx512bf16intrin.h>)
  // One instruction for the seven below, where the processor has it. It makes subnormals 0.
  if (__builtin_cpu_supports("avx512bf16")) {
    Halves rounded;
    asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
    return write(p, rounded);
  }
#endif
  const Bits bits = (Bits)x;  // arithmetic has made any NaN quiet, so its high half is a NaN too
  write(p, high_halves(x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits));
}

// Stores past the caches, to an aligned address, without first reading the line. `fence` ends a run of them.
#ifdef PF_AVX512
PF_INLINE void stream(float* p, Vec x) { _mm512_stream_ps(p, x); }
PF_INLINE void fence() { _mm_sfence(); }
#else
PF_INLINE void stream(float* p, Vec x) { store(p, x); }  // narrower vectors would write partial lines
PF_INLINE void fence() {}
#endif

// Within its scope, subnormal results become 0. Intel cores take over 100 cycles to make each.
struct FlushSubnormals {
#ifdef __SSE2__
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#else
  FlushSubnormals() {}
#endif
};

}  // namespace pf::cpu::PF_ISA
