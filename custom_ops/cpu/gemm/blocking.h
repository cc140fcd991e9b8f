// C[M, N] = A[M, K] B[K, N] for matrices of any size and format, cut into blocks that suit the caches.
#pragma once

#include "cpu/gemm/format.h"
#include "cpu/units/unit.h"

namespace pf::cpu::PF_TARGET {

// kMaxBlockK x kBlockN floats of B (192 KiB) stay in the second-level cache, and a tile's rows of A in the
// first. Up to kBlockM rows share the cost of copying those floats.
constexpr int64_t kBlockM = 512, kBlockN = 192;

// With a few rows the time goes in reading the weight, so it is widened in registers and never copied.
inline bool suits_gemv(int64_t M, const Matrix& B) {
  return M <= kernels_for(B).max_gemv_rows && !B.transposed;
}

// The size of the block of C that one task computes.
struct BlockShape {
  int64_t rows, columns;
};

BlockShape gemv_block_shape(int64_t M, int64_t N, int threads);
BlockShape gemm_block_shape(int64_t M, int64_t N, int threads);
BlockShape unit_block_shape(const Unit& unit, int64_t M, int64_t N, int64_t row_bytes, int threads);

// Each computes one block of A B, for K > 0, into float32 rows that are padded to whole panels. Unless B is
// transposed, its scales are left to `scale_columns`.
void gemv_block(const Matrix& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride);
void gemm_block(const Matrix& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride);

// Applies B's column scales, if it has any, to the finished sums of a block.
void scale_columns(const Matrix& B, const Block& block, float* C, int64_t c_stride);

}  // namespace pf::cpu::PF_TARGET
