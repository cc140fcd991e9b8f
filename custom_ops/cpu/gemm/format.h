// What a weight format provides. To add one, give it a line in PF_PACKED_FORMATS, and define its
// FormatKernels, k<name>, in a file under formats/.
#pragma once

#include "api/matrix.h"
#include "cpu/gemm/tile.h"

namespace pf::cpu::PF_TARGET {

// A part of a matrix. `row` and `column` are multiples of kPanel.
struct Block {
  int64_t row, rows, column, columns;
};

// Some columns of a weight that is being packed, as floats. Zeros pad them to whole panels.
struct WeightColumns {
  const float* data;  // [K][stride]
  int64_t stride, K;
  int64_t column, columns;  // their place in the weight; `column` is a multiple of kPanel
  const float* max_abs;     // of each column, padded likewise
};

// Every float32 product sums in one order, so that a row's bits do not depend on how many rows there are:
// K is cut into even blocks, each block is one chain of multiply-adds from 0, and the blocks are added in
// turn.
constexpr int64_t kMaxBlockK = 256;
constexpr int64_t k_block(int64_t K) { return round_up(ceil_div(K, ceil_div(K, kMaxBlockK)), kPanel); }

struct FormatKernels {
  // Copies a block as floats, with rows `stride` apart and zeros up to a whole vector.
  void (*read_rows)(const Matrix& matrix, const Block& block, float* to, int64_t stride);

  // Copies a block as floats in the order in which tiles read B: [columns / kTileN][rows][kTileN].
  void (*read_strips)(const Matrix& matrix, const Block& block, float* to);

  // C = A B[:, block's columns] before B's scales, for at most max_gemv_rows, in the order of `k_block`.
  // A's k_stride is 1, B is not transposed, and C's rows are padded to whole panels.
  void (*gemv)(const MatrixA& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride);
  int64_t max_gemv_rows;

  // Writes the columns into `packed`, with their padding and scales. Null for kRowMajor.
  void (*pack)(const WeightColumns& from, const Matrix& packed);
};

extern const FormatKernels kRowMajor;
#define PF_DECLARE(name, ...) extern const FormatKernels k##name;
PF_PACKED_FORMATS(PF_DECLARE)
#undef PF_DECLARE

inline const FormatKernels& kernels_for(const Matrix& matrix) {
#define PF_ADDRESS(name, ...) &k##name,
  static constexpr const FormatKernels* kByFormat[] = {&kRowMajor, PF_PACKED_FORMATS(PF_ADDRESS)};
#undef PF_ADDRESS
  return *kByFormat[static_cast<int>(matrix.format)];
}

}  // namespace pf::cpu::PF_TARGET
