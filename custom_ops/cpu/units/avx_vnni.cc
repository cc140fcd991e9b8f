// int8 on AVX-VNNI: vpdpbusd on 256 bits, for CPUs with no AVX-512.
#include <immintrin.h>

#include "cpu/units/register_tiles.h"

namespace pf::cpu {
namespace {

struct Instructions {
  // 12 sums, 2 vectors of B and a broadcast of A fill 15 of 16 registers.
  static constexpr int kLanes = 8, kRows = 6, kPanels = 1;
  static constexpr bool kUnsignedB = true;
  using Ints = Vector<int32_t, kLanes>;

  static PF_INLINE Ints prepare(Ints b) { return b; }
  static PF_INLINE Ints add(Ints sum, Ints a, Ints b) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)b, (__m256i)a);
  }

  template <class Sums, class Steps>
  static PF_INLINE void add_products(Sums& sums, Steps& steps) {
    add_outer_products<Instructions>(sums, steps);
  }
};

}  // namespace

constexpr Unit kAvxVnniInt8{"avx_vnni", 1, multiply<Int8Tiles, Instructions>};

}  // namespace pf::cpu
