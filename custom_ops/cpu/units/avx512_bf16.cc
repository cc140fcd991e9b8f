// bfloat16 on AVX-512. vdpbf16ps adds two products to each lane, and takes subnormals for 0.
#include <immintrin.h>

#include "cpu/units/register_tiles.h"

namespace pf::cpu {
namespace {

struct Instructions {
  // 24 sums, 4 vectors of B and a broadcast of A fill 29 of 32 registers.
  static constexpr int kLanes = 16, kRows = 6, kPanels = 4;
  using Words = Vector<int32_t, kLanes>;
  using Floats = Vector<float, kLanes>;

  static PF_INLINE Words prepare(Words b) { return b; }
  static PF_INLINE Floats add(Floats sum, Words a, Words b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)b, (__m512bh)a);
  }

  template <class Sums, class Steps>
  static PF_INLINE void add_products(Sums& sums, Steps& steps) {
    add_outer_products<Instructions>(sums, steps);
  }
};

}  // namespace

constexpr Unit kAvx512BFloat16{"avx512_bf16", 1, multiply<BFloat16Tiles, Instructions>};

}  // namespace pf::cpu
