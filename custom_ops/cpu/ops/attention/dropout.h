// Dropout as a hash of (seed, row, key): backward replays it, and the `paddle` backend draws the same.
#pragma once

#include "cpu/simd/simd.h"

namespace pf::cpu::PF_TARGET {

template <class U>
PF_INLINE U mix(U x) {
  x = (x ^ x >> 16) * 0x45d9f3bu;
  x = (x ^ x >> 16) * 0x45d9f3bu;
  return x ^ x >> 16;
}

// `row` numbers the queries as [batch, head, query].
inline uint32_t dropout_stream(uint32_t seed, int64_t row) {
  return mix(mix(seed) + static_cast<uint32_t>(row));
}

// For one key and a vector of rows: 0 where dropped, else 1 / (1 - probability).
PF_INLINE Vec dropout_factors(Bits streams, int64_t key, float probability) {
  const Ints draws = (Ints)(mix(streams + static_cast<uint32_t>(key) * 0x3c6ef35fu) >> 8);
  return draws >= static_cast<int32_t>(probability * 0x1p24f) ? splat(1 / (1 - probability)) : Vec{};
}

}  // namespace pf::cpu::PF_TARGET
