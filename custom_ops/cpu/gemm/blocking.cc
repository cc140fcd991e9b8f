#include "cpu/gemm/blocking.h"

#include "cpu/runtime/memory.h"

namespace pf::cpu::PF_TARGET {
namespace {

bool is_plain_floats(const Matrix& matrix) {
  return matrix.format == WeightFormat::kRowMajor && matrix.base.dtype == DType::kFloat32 &&
         !matrix.transposed;
}

// A block of A: where it lies if it can be read there, else copied with rows `stride` apart.
MatrixA read_a(const Matrix& A, const Block& block, float* scratch, int64_t stride) {
  if (is_plain_floats(A)) {
    return {static_cast<const float*>(A.base.data) + block.row * A.stride + block.column, A.stride, 1};
  }
  kernels_for(A).read_rows(A, block, scratch, stride);
  return {scratch, stride, 1};
}

// C = A B, with B in strips of [K][kTileN]. A tile's rows of A meet every strip before the next rows do.
void multiply_strips(const MatrixA A, const float* strips, const MatrixC C, int64_t M, int64_t N, int64_t K) {
  int64_t row = 0;
  while (row < M) {
    const int64_t height = tile_height(M - row);
    const MatrixA a_rows{A.data + row * A.m_stride, A.m_stride, 1};
    // With each strip, ask for one of the next tile's rows.
    int64_t next_row = row + height;
    const int64_t next_end = std::min(M, next_row + kTileM);
    for (int64_t column = 0; column < N; column += kTileN) {
      if (next_row < next_end) {
        for (int64_t k = 0; k < K; k += kLineFloats)
          __builtin_prefetch(A.data + next_row * A.m_stride + k, 0, 2);
        ++next_row;
      }
      const MatrixB b_strip{strips + column * K, kTileN};
      const MatrixC c_tile{C.data + row * C.stride + column, C.stride, C.accumulate};
      multiply(a_rows, b_strip, c_tile, height, std::min<int64_t>(kTileN, N - column), K);
    }
    row += height;
  }
}

}  // namespace

// An even split into long runs of panels, which stream best. A block's sums take at most 128 KiB.
BlockShape gemv_block_shape(int64_t M, int64_t N, int threads) {
  const int64_t max_columns = std::clamp<int64_t>((32 << 10) / M, 16 * kPanel, 4096);
  const int64_t runs = round_up(ceil_div(N, max_columns), threads);
  const int64_t columns = round_up(ceil_div(N, runs), 2 * kPanel);
  return {M, ceil_div(N, columns) < threads && columns > 2 * kPanel ? columns - 2 * kPanel : columns};
}

BlockShape unit_block_shape(const Unit& unit, int64_t M, int64_t N, int64_t row_bytes, int threads) {
  constexpr int64_t kMinRows = 96;
  const RowBlocks& blocks = unit.row_blocks;
  const int64_t max_rows = std::clamp(blocks.max_bytes / row_bytes, kMinRows, blocks.max_rows);
  if (M <= max_rows) return gemv_block_shape(M, N, threads);
  const int64_t rows = round_up(ceil_div(M, ceil_div(M, max_rows)), blocks.multiple);
  const int64_t wanted_runs = threads == 1 ? 1 : ceil_div(4 * threads, ceil_div(M, rows));
  const int64_t columns = gemv_block_shape(rows, N, 1).columns;
  return {rows, std::min(columns, round_up(ceil_div(N, wanted_runs), 4 * kPanel))};
}

// The largest blocks that still leave each thread several. Rows are cut first, and then columns.
BlockShape gemm_block_shape(int64_t M, int64_t N, int threads) {
  constexpr int64_t kMinRows = 192;
  constexpr int64_t kColumnStep = 64;  // whole tiles and whole panels on every target
  const int64_t wanted_blocks = threads == 1 ? 1 : 6 * threads;
  const int64_t wanted_row_blocks = ceil_div(wanted_blocks, ceil_div(N, kBlockN));
  const int64_t row_blocks = std::max(ceil_div(M, kBlockM), std::min(M / kMinRows, wanted_row_blocks));
  int64_t columns = kBlockN;
  while (columns > kColumnStep && row_blocks * ceil_div(N, columns) < wanted_blocks) columns -= kColumnStep;
  return {round_up(ceil_div(M, row_blocks), kPanel), columns};
}

void gemv_block(const Matrix& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride) {
  const int64_t a_stride = round_up(K, kLanes);
  const Scratch a_copy(is_plain_floats(A) ? 0 : block.rows * a_stride);
  const MatrixA a = read_a(A, {block.row, block.rows, 0, K}, a_copy, a_stride);
  kernels_for(B).gemv(a, B, K, block, C, c_stride);
}

// Each block of K copies its part of B to strips, and adds to C.
void gemm_block(const Matrix& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride) {
  constexpr int64_t kAStride = kMaxBlockK + kLineFloats;  // keeps a tile's rows in different cache sets
  const Scratch strips(kMaxBlockK * round_up(block.columns, kTileN));
  const Scratch a_copy(is_plain_floats(A) ? 0 : block.rows * kAStride);
  const int64_t step = k_block(K);
  Matrix unscaled = B;
  if (!B.transposed) unscaled.scales = nullptr;
  for (int64_t k = 0; k < K; k += step) {
    const int64_t k_count = std::min(step, K - k);
    kernels_for(B).read_strips(unscaled, {k, k_count, block.column, block.columns}, strips);
    const MatrixA a = read_a(A, {block.row, block.rows, k, k_count}, a_copy, kAStride);
    multiply_strips(a, strips, {C, c_stride, /*accumulate=*/k > 0}, block.rows, block.columns, k_count);
  }
}

void scale_columns(const Matrix& B, const Block& block, float* C, int64_t c_stride) {
  if (!B.scales || B.transposed) return;
  const Row<float> scales(floats(B.scales + block.column));
  for (int64_t m = 0; m < block.rows; ++m) {
    float* const c = C + m * c_stride;
    for_each_vector(block.columns, [&](int64_t n, auto lanes)
                                       PF_LAMBDA { store(c + n, load(c + n) * scales.load(n, lanes)); });
  }
}

}  // namespace pf::cpu::PF_TARGET
