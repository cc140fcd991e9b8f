// What the formats' gemv kernels share. With a few rows of A the time goes in reading the weight, so they
// widen it in registers and never copy it.
#pragma once

#include "cpu/gemm/format.h"

namespace pf::cpu::PF_TARGET {

constexpr int kMaxGemvRows = kTileM;

// Applies B's column scales, if it has any, to the finished sums of a block.
inline void scale_columns(const Matrix& B, const Block& block, float* C, int64_t c_stride) {
  if (!B.scales) return;
  const Row<float> scales(floats(B.scales + block.column));
  for (int64_t m = 0; m < block.rows; ++m) {
    float* const c = C + m * c_stride;
    for_each_vector(block.columns, [&](int64_t n, auto lanes)
                                       PF_LAMBDA { store(c + n, load(c + n) * scales.load(n, lanes)); });
  }
}

}  // namespace pf::cpu::PF_TARGET
