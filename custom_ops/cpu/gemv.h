// A few rows times a weight. The time goes in reading the weight, so it is widened in registers and
// never copied.
#pragma once

#include "cpu/matrix.h"

namespace pf::cpu::PF_ISA {

constexpr int64_t kMaxGemvRows = kTileRows;

// sums[kRows, kVectors] (+)= x[:, first:last] weight[first:last, column:]
template <int kRows, int kVectors, class R, class Lanes>
PF_INLINE void gemv_tile(const Left& x, const Matrix& m, R weight, int64_t column, int64_t first,
                         int64_t last, float* out, int64_t out_stride, Lanes lanes) {
  const int64_t step = m.packed ? kPanel : m.stride;
  int64_t offsets[kVectors];
  Vec sums[kRows][kVectors];
  PF_UNROLL for (int v = 0; v < kVectors; ++v) {
    offsets[v] = stored_offset(m, 0, column + v * kLanes);
    PF_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = Vec{};
  }
  for (int64_t k = first; k < last; ++k) {
    Vec columns[kVectors];
    PF_UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = weight.load(offsets[v] + k * step, lanes);
    PF_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec element = splat(x.data[r * x.row_stride + k]);
      PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += element * columns[v];
    }
  }
  PF_UNROLL for (int r = 0; r < kRows; ++r) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* const sum = out + r * out_stride + v * kLanes;
      store(sum, first ? load(sum) + sums[r][v] : sums[r][v]);
    }
  }
}

// sums[rows, columns] = x weight[:, column:column + columns], for a weight that is not transposed.
inline void gemv(const Left& x, int64_t rows, int64_t depth, const Matrix& m, int64_t column, int64_t columns,
                 float* sums, int64_t stride) {
  with_weight_type(m.base.dtype, [&](auto tag) {
    with_constant<kMaxGemvRows>(rows, [&](auto constant) {
      constexpr int kRows = decltype(constant)::value;
      constexpr int kVectors = kRows == 1 ? std::min(8, 64 / kLanes) : kRows == 2 ? 4 : kTileVectors;
      const typename decltype(tag)::Type weight(m.base);
      // A panel is read from end to end. A plain weight is swept 8 rows at a time, as 8 sequential streams.
      const int64_t step = m.packed ? depth : 8;
      for (int64_t first = 0; first < depth; first += step) {
        const int64_t last = std::min(depth, first + step);
        int64_t j = 0;
        for (; j + kVectors * kLanes <= columns; j += kVectors * kLanes) {
          gemv_tile<kRows, kVectors>(x, m, weight, column + j, first, last, sums + j, stride, Whole{});
        }
        for_each_vector(columns - j, [&](int64_t i, auto lanes) PF_LAMBDA {
          gemv_tile<kRows, 1>(x, m, weight, column + j + i, first, last, sums + j + i, stride, lanes);
        });
      }
    });
  });
  if (!m.scales) return;
  const Row<float> scales(floats(m.scales + column));
  for (float* row = sums; row < sums + rows * stride; row += stride) {
    for_each_vector(columns, [&](int64_t j, auto lanes)
                                 PF_LAMBDA { store(row + j, load(row + j) * scales.load(j, lanes)); });
  }
}

}  // namespace pf::cpu::PF_ISA
