// int8 on Arm's dotprod. sdot adds four signed products to each lane.
#include <arm_neon.h>

#include "cpu/units/register_tiles.h"

namespace pf::cpu {
namespace {

struct Instructions {
  // 24 sums, 4 vectors of B, A and the sign bits fill 30 of 32 registers.
  static constexpr int kLanes = 4, kRows = 6, kPanels = 1;
  static constexpr bool kUnsignedB = false;
  using Ints = Vector<int32_t, kLanes>;

  static PF_INLINE Ints prepare(Ints b) { return b ^ int32_t(0x80808080); }
  static PF_INLINE Ints add(Ints sum, Ints a, Ints b) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
  }

  template <class Sums, class Steps>
  static PF_INLINE void add_products(Sums& sums, Steps& steps) {
    add_outer_products<Instructions>(sums, steps);
  }
};

}  // namespace

constexpr Unit kDotprodInt8{"dotprod", 1, multiply<Int8Tiles, Instructions>};

}  // namespace pf::cpu
