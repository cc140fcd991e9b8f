// int8 on plain AVX2. vpmaddubsw sums pairs of products in 16 bits, and vpmaddwd widens those sums. Both take
// a multiplier, so two steps are added in 16 bits before they are widened: 3 multiplies for 64 products,
// where float32 takes 8. A is rounded so that those sums fit (`Unit::sums_in_16_bits`).
#include <immintrin.h>

#include "cpu/units/register_tiles.h"

namespace pf::cpu {
namespace {

struct Instructions {
  // 8 sums, 2 steps of 2 vectors of B, a broadcast of A and 3 products fill the 16 registers.
  static constexpr int kLanes = 8, kRows = 4, kPanels = 1;
  static constexpr bool kUnsignedB = true;
  using Ints = Vector<int32_t, kLanes>;

  static PF_INLINE __m256i pair_sums(Ints b, const char* a) {
    return _mm256_maddubs_epi16((__m256i)b, (__m256i)(Ints{} + read<int32_t>(a)));
  }

  template <int kHeight, class Steps>
  static PF_INLINE void add_products(Ints (&sums)[kHeight][2], Steps& s) {
    do {
      Ints b[2][2];
      PF_UNROLL for (int i = 0; i < 4; ++i) b[i / 2][i % 2] = s.template b_vector<Ints>(i % 2, i / 2);
      PF_UNROLL for (int m = 0; m < kHeight; ++m) {
        const char* const a = s.a + m * s.a_stride;
        PF_UNROLL for (int v = 0; v < 2; ++v) {
          const __m256i fours = _mm256_add_epi16(pair_sums(b[0][v], a), pair_sums(b[1][v], a + kWordBytes));
          sums[m][v] += (Ints)_mm256_madd_epi16(fours, _mm256_set1_epi16(1));
        }
      }
      s.template next<1>();
      s.template next<1>();
    } while (s.count);
  }
};

struct Int16Instructions {
  // 12 sums, 2 vectors of B, a broadcast of A and a product fill the 16 registers.
  static constexpr int kLanes = 8, kRows = 6, kPanels = 1;
  static constexpr bool kUnsignedB = false;
  using Ints = Vector<int32_t, kLanes>;

  static PF_INLINE Ints prepare(Ints b) { return b; }
  static PF_INLINE Ints add(Ints sum, Ints a, Ints b) {
    return sum + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  }

  template <class Sums, class Steps>
  static PF_INLINE void add_products(Sums& sums, Steps& steps) {
    add_outer_products<Int16Instructions>(sums, steps);
  }
};

}  // namespace

constexpr Unit kAvx2Int8{"avx2",
                         2,
                         multiply<Int8Tiles, Instructions>,
                         {},
                         /*sums_in_16_bits=*/true,
                         multiply<Int8Tiles, Int16Instructions>};

}  // namespace pf::cpu
