// bfloat16 on Arm's bfmmla, which takes subnormals for 0.
#include "cpu/units/mmla.h"

namespace pf::cpu {
namespace {

struct Instructions {
  // 24 sums, 3 pairs of rows and 4 vectors of B fill 31 of 32 registers.
  static constexpr int kLanes = 4, kRows = 6, kPanels = 1;
  using Floats = Vector<float, kLanes>;

  static PF_INLINE Floats add(Floats sum, int32x4_t a, int32x4_t b) {
    return (Floats)vbfmmlaq_f32((float32x4_t)sum, vreinterpretq_bf16_s32(b), vreinterpretq_bf16_s32(a));
  }

  template <class Sums, class Steps>
  static PF_INLINE void add_products(Sums& sums, Steps& steps) {
    add_matrix_products<Instructions>(sums, steps);
  }
};

}  // namespace

constexpr Unit kBfmmlaBFloat16{"bfmmla", 2, multiply<BFloat16Tiles, Instructions>};

}  // namespace pf::cpu
