// C[M, N] = A[M, K] B[K, N] in float32, one tile of registers at a time, for operands that are in cache.
// Attention and the linear layers both rest on it.
#pragma once

#include <type_traits>

#include "cpu/simd/rows.h"

namespace pf::cpu::PF_TARGET {

// 6 x 2 vectors of C, 2 of B and a broadcast of A fill 15 of 16 registers; 6 x 4 fill 29 of AVX-512's 32.
// Either has more independent sums than two multiply-add units of latency 4 need.
constexpr int kTileM = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileN = kTileVectors * kLanes;

// Its elements are broadcast, so it may have any strides.
struct MatrixA {
  const float* data;
  int64_t m_stride, k_stride;
};

// Rows of whole vectors.
struct MatrixB {
  const float* data;
  int64_t stride;
};

// Rows of whole vectors.
struct MatrixC {
  float* data;
  int64_t stride;
  bool accumulate = false;                // add to C instead of replacing it
  const float* column_factors = nullptr;  // multiply the old C before adding to it
};

// The tile of C at (row, column), kM rows by kVectors vectors. It stays in registers while each step of K
// adds the outer product of a column of A and a row of B.
template <int kM, int kVectors>
PF_NOINLINE void multiply_tile(const MatrixA& A, const MatrixB& B, const MatrixC& C, int64_t row,
                               int64_t column, int64_t K) {
  const int64_t a_m_stride = A.m_stride, a_k_stride = A.k_stride;
  const int64_t b_stride = B.stride, c_stride = C.stride;
  const float* a = A.data + row * a_m_stride;
  const float* b = B.data + column;
  float* const c = C.data + row * c_stride + column;

  Vec sums[kM][kVectors];
  PF_UNROLL for (int m = 0; m < kM; ++m) {
    __builtin_prefetch(c + m * c_stride);
    PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = Vec{};
  }

  do {
    Vec b_row[kVectors];
    PF_UNROLL for (int v = 0; v < kVectors; ++v) b_row[v] = load(b + v * kLanes);
    PF_UNROLL for (int m = 0; m < kM; ++m) {
      const Vec a_element = splat(a[m * a_m_stride]);
      PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] += a_element * b_row[v];
    }
    a += a_k_stride;
    b += b_stride;
  } while (--K);

  if (C.accumulate) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec factor = C.column_factors ? load(C.column_factors + column + v * kLanes) : splat(1);
      PF_UNROLL for (int m = 0; m < kM; ++m) sums[m][v] += factor * load(c + m * c_stride + v * kLanes);
    }
  }
  PF_UNROLL for (int m = 0; m < kM; ++m) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) store(c + m * c_stride + v * kLanes, sums[m][v]);
  }
}

// Calls body(constant), where constant.value is n as a compile-time constant, for n from 1 to kMax.
template <int kMax, class Body>
PF_INLINE void with_constant(int64_t n, Body body) {
  if (n == kMax) return body(std::integral_constant<int, kMax>{});
  if constexpr (kMax > 1) with_constant<kMax - 1>(n, body);
}

// The next tile's height. 7 and 8 rows end as 4 + 3 and 4 + 4: tiles of one or two rows stall.
constexpr int64_t tile_height(int64_t remaining_rows) {
  if (remaining_rows <= kTileM) return remaining_rows;
  return remaining_rows <= kTileM + 2 ? 4 : kTileM;
}

// The tiles of C that start at `column`, from top to bottom.
template <int kVectors>
PF_INLINE void multiply_strip(const MatrixA& A, const MatrixB& B, const MatrixC& C, int64_t M, int64_t column,
                              int64_t K) {
  int64_t row = 0;
  while (row < M) {
    const int64_t height = tile_height(M - row);
    with_constant<kTileM>(
        height, [&](auto m) PF_LAMBDA { multiply_tile<m.value, kVectors>(A, B, C, row, column, K); });
    row += height;
  }
}

// C = A B, with K > 0 and N rounded up to whole vectors.
inline void multiply(const MatrixA& A, const MatrixB& B, const MatrixC& C, int64_t M, int64_t N, int64_t K) {
  for (int64_t column = 0; column < N; column += kTileN) {
    const int64_t vectors = std::min<int64_t>(kTileVectors, ceil_div(N - column, kLanes));
    with_constant<kTileVectors>(vectors,
                                [&](auto v) PF_LAMBDA { multiply_strip<v.value>(A, B, C, M, column, K); });
  }
}

}  // namespace pf::cpu::PF_TARGET
