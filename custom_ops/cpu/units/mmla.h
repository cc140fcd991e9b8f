// add_products for Arm's matrix instructions. One multiplies two columns of B by two rows of A, over two
// steps, into {column 0 row 0, column 0 row 1, column 1 row 0, column 1 row 1}.
#pragma once

#include <arm_neon.h>

#include "cpu/units/register_tiles.h"

namespace pf::cpu {
namespace {

template <class Mmla, class Sum, int kRows, int kVectors, class Steps>
PF_INLINE void add_matrix_products(Sum (&sums)[kRows][kVectors], Steps& s) {
  // Row 2 p + 1 of an odd tile's last pair repeats row 2 p, and is dropped.
  constexpr int kPairs = (kRows + 1) / 2, kLast = kRows - 1;
  Sum squares[kPairs][kVectors][2];
  PF_UNROLL for (int p = 0; p < kPairs; ++p) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int32x4_t upper = (int32x4_t)sums[2 * p][v],
                      lower = (int32x4_t)sums[2 * p < kLast ? 2 * p + 1 : kLast][v];
      squares[p][v][0] = (Sum)vzip1q_s32(upper, lower);
      squares[p][v][1] = (Sum)vzip2q_s32(upper, lower);
    }
  }

  do {
    int32x4_t a[kPairs];
    PF_UNROLL for (int p = 0; p < kPairs; ++p) {
      const char* const upper = s.a + 2 * p * s.a_stride;
      a[p] =
          vcombine_s32(read<int32x2_t>(upper), read<int32x2_t>(2 * p < kLast ? upper + s.a_stride : upper));
    }
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int32x4_t first = s.template b_vector<int32x4_t>(v),
                      second = s.template b_vector<int32x4_t>(v, 1);
      const int32x4_t left = vzip1q_s32(first, second), right = vzip2q_s32(first, second);
      PF_UNROLL for (int p = 0; p < kPairs; ++p) {
        squares[p][v][0] = Mmla::add(squares[p][v][0], a[p], left);
        squares[p][v][1] = Mmla::add(squares[p][v][1], a[p], right);
      }
    }
    s.template next<1>();
    s.template next<1>();
  } while (s.count);

  PF_UNROLL for (int m = 0; m < kRows; ++m) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int32x4_t left = (int32x4_t)squares[m / 2][v][0], right = (int32x4_t)squares[m / 2][v][1];
      sums[m][v] = (Sum)(m % 2 ? vuzp2q_s32(left, right) : vuzp1q_s32(left, right));
    }
  }
}

}  // namespace
}  // namespace pf::cpu
