// float16 conversion for the host run, by the compiler's own type: GCC 12 or Clang 15 and later.
#pragma once

#include <bit>
#include <cstdint>

struct __half {
  uint16_t bits;
};

struct alignas(4) __half2 {
  __half x, y;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline float __half2float(__half x) { return std::bit_cast<_Float16>(x); }
inline __half2 __floats2half2_rn(float x, float y) {
  return {std::bit_cast<__half>(static_cast<_Float16>(x)), std::bit_cast<__half>(static_cast<_Float16>(y))};
}
