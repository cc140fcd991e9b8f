// bfloat16 conversion for the host run.
#pragma once

#include <bit>
#include <cstdint>

struct alignas(4) __nv_bfloat162 {
  uint16_t x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) {
  const auto nearest_even = [](float value) -> uint16_t {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return {nearest_even(x), nearest_even(y)};
}
