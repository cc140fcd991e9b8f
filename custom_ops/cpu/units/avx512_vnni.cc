// int8 on AVX-512 VNNI. vpdpbusd adds four unsigned-by-signed products to each lane.
#include <immintrin.h>

#include "cpu/units/register_tiles.h"

namespace pf::cpu {
namespace {

struct Instructions {
  // 24 sums, 4 vectors of B and a broadcast of A fill 29 of 32 registers.
  static constexpr int kLanes = 16, kRows = 6, kPanels = 4;
  static constexpr bool kUnsignedB = true;
  using Ints = Vector<int32_t, kLanes>;

  static PF_INLINE Ints prepare(Ints b) { return b; }
  static PF_INLINE Ints add(Ints sum, Ints a, Ints b) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)b, (__m512i)a);
  }

  template <class Sums, class Steps>
  static PF_INLINE void add_products(Sums& sums, Steps& steps) {
    add_outer_products<Instructions>(sums, steps);
  }
};

}  // namespace

constexpr Unit kAvx512VnniInt8{"avx512_vnni", 1, multiply<Int8Tiles, Instructions>};

}  // namespace pf::cpu
