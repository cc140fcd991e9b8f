// int8 on Arm's i8mm. usmmla multiplies unsigned columns by signed rows.
#include "cpu/units/mmla.h"

namespace pf::cpu {
namespace {

struct Instructions {
  // 24 sums, 3 pairs of rows and 4 vectors of B fill 31 of 32 registers.
  static constexpr int kLanes = 4, kRows = 6, kPanels = 1;
  static constexpr bool kUnsignedB = true;
  using Ints = Vector<int32_t, kLanes>;

  static PF_INLINE Ints add(Ints sum, int32x4_t a, int32x4_t b) {
    return (Ints)vusmmlaq_s32((int32x4_t)sum, (uint8x16_t)b, (int8x16_t)a);
  }

  template <class Sums, class Steps>
  static PF_INLINE void add_products(Sums& sums, Steps& steps) {
    add_matrix_products<Instructions>(sums, steps);
  }
};

}  // namespace

constexpr Unit kI8mmInt8{"i8mm", 2, multiply<Int8Tiles, Instructions>};

}  // namespace pf::cpu
