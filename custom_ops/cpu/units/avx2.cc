// int8 on plain AVX2. vpmaddubsw saturates its 16-bit pair sums, and 2 x 255 x 127 does not fit. So it gets
// |b|, and a with the sign of b: 2 x 127 x 127 does.
#include <immintrin.h>

#include "cpu/units/register_tiles.h"

namespace pf::cpu {
namespace {

struct Instructions {
  // 8 sums, 2 vectors of B and their magnitudes, A, the ones and a product fill 15 of 16 registers.
  static constexpr int kLanes = 8, kRows = 4, kPanels = 1;
  static constexpr bool kUnsignedB = false;
  using Ints = Vector<int32_t, kLanes>;

  struct SignedB {
    __m256i value, magnitude;
  };

  static PF_INLINE SignedB prepare(Ints b) {
    const __m256i value = (__m256i)(b ^ int32_t(0x80808080));
    return {value, _mm256_abs_epi8(value)};
  }
  static PF_INLINE Ints add(Ints sum, Ints a, const SignedB& b) {
    const __m256i pairs = _mm256_maddubs_epi16(b.magnitude, _mm256_sign_epi8((__m256i)a, b.value));
    return sum + (Ints)_mm256_madd_epi16(pairs, (__m256i)(Ints{} + 0x00010001));
  }

  template <class Sums>
  static PF_INLINE void add_products(Sums& sums, Steps& steps) {
    add_outer_products<Instructions>(sums, steps);
  }
};

}  // namespace

constexpr Unit kAvx2Int8{"avx2", 1, multiply<Int8Tiles, Instructions>};

}  // namespace pf::cpu
