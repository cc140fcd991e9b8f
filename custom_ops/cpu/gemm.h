// The register-blocked product behind attention and the linear layers.
#pragma once

#include "cpu/rows.h"

namespace pf::cpu::PF_ISA {

// 6 x 2 vectors of sums, 2 of b and a broadcast fill 15 of 16 registers; 6 x 4 fill 29 of AVX-512's 32.
// Either has more independent sums than two multiply-add units of latency 4 need.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileWidth = kTileVectors * kLanes;

// Its elements are broadcast, so it may have any strides.
struct Left {
  const float* data;
  int64_t row_stride, depth_stride;
};

// Rows of whole vectors.
struct Right {
  const float* data;
  int64_t stride;
};

struct Sums {
  float* data;
  int64_t stride;
  bool accumulate = false;
  const float* column_factors = nullptr;  // multiply the old sums before adding to them
};

template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const Left& a, const Right& b, const Sums& c, int64_t row,
                                             int64_t column, int64_t depth) {
  const int64_t row_stride = a.row_stride, depth_stride = a.depth_stride, b_stride = b.stride,
                c_stride = c.stride;
  const float *left = a.data + row * row_stride, *right = b.data + column;
  float* const out = c.data + row * c_stride + column;
  Vec sums[kRows][kVectors];
  PF_UNROLL for (int r = 0; r < kRows; ++r) {
    __builtin_prefetch(out + r * c_stride);
    PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Vec{};
  }
  do {
    Vec columns[kVectors];
    PF_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = load(right + v * kLanes);
    PF_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec element = splat(left[r * row_stride]);
      PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += element * columns[v];
    }
    left += depth_stride;
    right += b_stride;
  } while (--depth);
  if (c.accumulate) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec factor = c.column_factors ? load(c.column_factors + column + v * kLanes) : splat(1);
      PF_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] += factor * load(out + r * c_stride + v * kLanes);
    }
  }
  PF_UNROLL for (int r = 0; r < kRows; ++r) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) store(out + r * c_stride + v * kLanes, sums[r][v]);
  }
}

// Calls body(constant), where decltype(constant)::value is n, for n from 1 to kMost.
template <int kMost, class Body>
PF_INLINE void with_constant(int64_t n, Body body) {
  if (n == kMost) return body(std::integral_constant<int, kMost>{});
  if constexpr (kMost > 1) with_constant<kMost - 1>(n, body);
}

// A tile's height with `remaining` rows to go. 7 and 8 end as 4 + 3 and 4 + 4: tiles of one or two rows
// stall.
constexpr int64_t tile_height(int64_t remaining) {
  return remaining <= kTileRows ? remaining : remaining <= kTileRows + 2 ? 4 : kTileRows;
}

// c[rows, width] = a[rows, depth] b[depth, width], with depth > 0 and width rounded up to whole vectors.
inline void multiply(const Left& a, const Right& b, const Sums& c, int64_t rows, int64_t width,
                     int64_t depth) {
  for (int64_t column = 0; column < width; column += kTileWidth) {
    with_constant<kTileVectors>(
        std::min<int64_t>(kTileVectors, ceil_div(width - column, kLanes)), [&](auto vectors) PF_LAMBDA {
          for (int64_t row = 0, height; row < rows; row += height) {
            height = tile_height(rows - row);
            with_constant<kTileRows>(height, [&](auto constant) PF_LAMBDA {
              multiply_tile<decltype(constant)::value, decltype(vectors)::value>(a, b, c, row, column, depth);
            });
          }
        });
  }
}

}  // namespace pf::cpu::PF_ISA
