// A few rows times a weight. The time goes in reading the weight, so it is widened in registers and
// never copied.
#pragma once

#include "cpu/matrix.h"

namespace pf::cpu::PF_ISA {

constexpr int64_t kMaxGemvRows = kTileRows;
constexpr int64_t kGemvPrefetchBytes = 4096;

// sums[kRows, kPanel] = x panel. Panels lie end to end, so taking them one at a time makes a task one
// sequential stream. Independent sums come from dealing the depth out to chains.
template <int kRows, class R>
PF_INLINE void gemv_panel(const Left& x, R panel, int64_t depth, float* out, int64_t out_stride) {
  constexpr int kVectors = kPanel / kLanes, kChains = std::max(1, 4 / kRows / (kVectors == 4 ? 2 : 1));
  constexpr int kRowBytes = kPanel * sizeof(*panel.data);
  Vec sums[kChains][kRows][kVectors] = {};
  const auto add = [&](int chain, int64_t k) PF_LAMBDA {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec column = panel.load(k * kPanel + v * kLanes);
      PF_UNROLL for (int r = 0; r < kRows; ++r) sums[chain][r][v] += x.data[r * x.row_stride + k] * column;
    }
  };
  int64_t k = 0;
  for (; k + 4 <= depth; k += 4) {
    const char* const ahead = reinterpret_cast<const char*>(panel.data + k * kPanel) + kGemvPrefetchBytes;
    PF_UNROLL for (int byte = 0; byte < 4 * kRowBytes; byte += 64) __builtin_prefetch(ahead + byte);
    PF_UNROLL for (int i = 0; i < 4; ++i) add(i % kChains, k + i);
  }
  for (; k < depth; ++k) add(0, k);
  PF_UNROLL for (int r = 0; r < kRows; ++r) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      PF_UNROLL for (int chain = 1; chain < kChains; ++chain) sums[0][r][v] += sums[chain][r][v];
      store(out + r * out_stride + v * kLanes, sums[0][r][v]);
    }
  }
}

// sums[kRows, columns] += x[:, :kDepth] weight[:kDepth, columns]: kDepth sequential streams.
template <int kRows, int kDepth, class R>
PF_INLINE void gemv_sweep(const Left& x, R weight, int64_t stride, int64_t columns, float* out,
                          int64_t out_stride) {
  float elements[kRows][kDepth];
  for (int r = 0; r < kRows; ++r) std::copy_n(x.data + r * x.row_stride, kDepth, elements[r]);
  for_each_vector(columns, [&](int64_t j, auto lanes) PF_LAMBDA {
    Vec sums[kRows] = {};
    PF_UNROLL for (int k = 0; k < kDepth; ++k) {
      const Vec row = weight.load(k * stride + j, lanes);
      PF_UNROLL for (int r = 0; r < kRows; ++r) sums[r] += elements[r][k] * row;
    }
    PF_UNROLL for (int r = 0; r < kRows; ++r)
        store(out + r * out_stride + j, load(out + r * out_stride + j) + sums[r]);
  });
}

// sums[rows, columns] = x weight[:, column:column + columns], for a weight that is not transposed.
// Rows of `sums` are padded to whole panels.
inline void gemv(const Left& x, int64_t rows, int64_t depth, const Matrix& m, int64_t column, int64_t columns,
                 float* sums, int64_t stride) {
  with_weight_type(m.base.dtype, [&](auto tag) {
    with_constant<kMaxGemvRows>(rows, [&](auto constant) {
      constexpr int kRows = decltype(constant)::value;
      const auto weight_at = [&](int64_t k, int64_t j) {
        return typename decltype(tag)::Type(m.base + stored_offset(m, k, column + j));
      };
      if (m.packed) {
        for (int64_t j = 0; j < columns; j += kPanel)
          gemv_panel<kRows>(x, weight_at(0, j), depth, sums + j, stride);
        return;
      }
      std::fill_n(sums, kRows * stride, 0.f);
      int64_t k = 0;
      for (; k + 8 <= depth; k += 8)
        gemv_sweep<kRows, 8>({x.data + k, x.row_stride, 1}, weight_at(k, 0), m.stride, columns, sums, stride);
      for (; k < depth; ++k)
        gemv_sweep<kRows, 1>({x.data + k, x.row_stride, 1}, weight_at(k, 0), m.stride, columns, sums, stride);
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
