// C[M, N] = A[M, K] B[K, N] for matrices of any size and format, cut into blocks that suit the caches.
#pragma once

#include "cpu/gemm/gemv.h"

namespace pf::cpu::PF_TARGET {

// kBlockK x kBlockN floats of B (192 KiB) stay in the second-level cache, and a tile's rows of A in the
// first. Up to kBlockM rows share the cost of copying those floats.
constexpr int64_t kBlockM = 512, kBlockN = 192, kBlockK = 256;

inline bool suits_gemv(int64_t M, const Matrix& B) { return M <= kMaxGemvRows && !B.transposed; }

// The size of the block of C that one task computes.
struct BlockShape {
  int64_t rows, columns;
};

BlockShape gemv_block_shape(int64_t M, int64_t N, int threads);
BlockShape gemm_block_shape(int64_t M, int64_t N, int threads);

// Each computes one block of A B, for K > 0, into float32 rows that are padded to whole panels.
void gemv_block(const Matrix& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride);
void gemm_block(const Matrix& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride);

}  // namespace pf::cpu::PF_TARGET
