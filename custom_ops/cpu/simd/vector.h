// The vector types, and what the compiler does well with them on any architecture. An architecture's header
// sets PF_LANES and includes this; kernels include simd.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "cpu/simd/attributes.h"

namespace pf::cpu::PF_TARGET {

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

PF_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }

// The high half of each lane is x as a bfloat16, rounded to nearest even. A NaN must be quiet, as arithmetic
// leaves it: its high half is then a NaN too.
PF_INLINE Bits round_high_halves(Vec x) {
  const Bits bits = (Bits)x;
  return x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits;
}

}  // namespace pf::cpu::PF_TARGET
