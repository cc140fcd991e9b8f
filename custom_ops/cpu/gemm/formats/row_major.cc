// A plain matrix: element (i, j) lies at i * stride + j. It has any float dtype, or int8 with scales.
#include "cpu/gemm/blocking.h"
#include "cpu/gemm/read.h"
#include "cpu/runtime/memory.h"

namespace pf::cpu::PF_TARGET {
namespace {

constexpr int kMaxSweepRows = 3;  // sweeps read B in the order in which it lies, but reload C
constexpr int kMaxGemvRows = 64;  // past this, copying B into strips is the cheaper

struct RowMajorLayout {
  static PF_INLINE int64_t offset(int64_t stride, int64_t i, int64_t j) { return i * stride + j; }
  static PF_INLINE int64_t adjacent_columns(int64_t columns) { return columns; }
};

template <class Body>
PF_INLINE void with_element_type(DType dtype, Body body) {
  if (dtype == DType::kInt8) return body(Tag<Row<int8_t>>{});
  with_row_type(dtype, body);
}

void read_rows(const Matrix& matrix, const Block& block, float* to, int64_t stride) {
  with_element_type(matrix.base.dtype,
                    [&](auto type) { read_block<RowMajorLayout>(type, matrix, block, ToRows{to, stride}); });
}

void read_strips(const Matrix& matrix, const Block& block, float* to) {
  with_element_type(matrix.base.dtype, [&](auto type) {
    read_block<RowMajorLayout>(type, matrix, block, ToStrips{to, block.rows});
  });
}

// C[kM, N] += A[kM, kK] B[kK, N]: kK sequential streams of B. Each sum's chain goes on from C.
template <int kM, int kK, class R>
PF_INLINE void gemv_sweep(const float* A, int64_t a_stride, R B, int64_t b_stride, int64_t N, float* C,
                          int64_t c_stride) {
  float a[kM][kK];
  for (int m = 0; m < kM; ++m) std::copy_n(A + m * a_stride, kK, a[m]);
  for_each_vector(N, [&](int64_t n, auto lanes) PF_LAMBDA {
    Vec sums[kM];
    PF_UNROLL for (int m = 0; m < kM; ++m) sums[m] = load(C + m * c_stride + n);
    PF_UNROLL for (int k = 0; k < kK; ++k) {
      const Vec b = B.load(k * b_stride + n, lanes);
      PF_UNROLL for (int m = 0; m < kM; ++m) sums[m] += a[m][k] * b;
    }
    PF_UNROLL for (int m = 0; m < kM; ++m) store(C + m * c_stride + n, sums[m]);
  });
}

// C[kM, N] = A[kM, K] B[K, N], for one block of K
template <int kM, class R>
PF_NOINLINE void gemv_rows(MatrixA A, R B, int64_t b_stride, int64_t N, int64_t K, float* C,
                           int64_t c_stride) {
  constexpr int kStreams = 8;
  std::fill_n(C, kM * c_stride, 0.f);
  int64_t k = 0;
  for (; k + kStreams <= K; k += kStreams) {
    gemv_sweep<kM, kStreams>(A.data + k, A.m_stride, B, b_stride, N, C, c_stride);
    B.data += kStreams * b_stride;
  }
  for (; k < K; ++k) {
    gemv_sweep<kM, 1>(A.data + k, A.m_stride, B, b_stride, N, C, c_stride);
    B.data += b_stride;
  }
}

template <class R>
void gemv_swept(Tag<R>, const MatrixA& A, const Matrix& B, int64_t K, const Block& block, float* C,
                int64_t c_stride) {
  const int64_t floats = block.rows * c_stride, step = k_block(K);
  const Scratch later_sums(floats);
  for (int64_t k = 0; k < K; k += step) {
    const MatrixA a{A.data + k, A.m_stride, 1};
    const R b(B.base + (k * B.stride + block.column));
    float* const sums = k == 0 ? C : later_sums;
    with_constant<kMaxSweepRows>(block.rows, [&](auto m) {
      gemv_rows<m.value>(a, b, B.stride, block.columns, std::min(step, K - k), sums, c_stride);
    });
    if (k > 0) accumulate(sums, floats, C);
  }
}

// Asks for a block of B a line at a time, row after row.
struct Prefetcher {
  const char* row;
  int64_t row_bytes, stride_bytes, at = 0;

  PF_INLINE void next() {
    __builtin_prefetch(row + at, 0, 2);
    if ((at += 64) < row_bytes) return;
    at = 0;
    row += stride_bytes;
  }
};

// C[kM, kTileN] (+)= A[kM, K] B[K, kTileN], asking for `lines` lines with each step of K.
template <int kM, class R>
PF_NOINLINE void multiply_in_place(MatrixA A, R B, int64_t b_stride, int64_t K, MatrixC C,
                                   Prefetcher& prefetcher, int64_t lines) {
  constexpr int kVectors = kTileN / kLanes;
  Vec sums[kM][kVectors];
  PF_UNROLL for (int m = 0; m < kM; ++m) { PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = Vec{}; }
  Prefetcher ahead = prefetcher;
  for (int64_t k = 0; k < K; ++k, B.data += b_stride) {
    for (int64_t line = 0; line < lines; ++line) ahead.next();
    Vec b[kVectors];
    PF_UNROLL for (int v = 0; v < kVectors; ++v) b[v] = load(B.data + v * kLanes);
    PF_UNROLL for (int m = 0; m < kM; ++m) {
      PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] += A.data[m * A.m_stride + k] * b[v];
    }
  }
  prefetcher = ahead;
  PF_UNROLL for (int m = 0; m < kM; ++m) {
    PF_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* const out = C.data + m * C.stride + v * kLanes;
      store(out, C.accumulate ? sums[m][v] + load(out) : sums[m][v]);
    }
  }
}

// For whole tiles of columns. Tiles read a block of B from the second-level
// cache while they ask for the next, so that reading and arithmetic overlap.
template <class R>
void gemv_tiled(Tag<R>, const MatrixA& A, const Matrix& B, int64_t K, const Block& block, float* C,
                int64_t c_stride) {
  constexpr int64_t kBlockColumns = 256;
  const int64_t size = size_of(B.base.dtype), step = k_block(K), tiles = ceil_div(block.rows, kTileM);
  const int64_t tile_lines = ceil_div(kTileN * size, 64);
  const auto at = [&](int64_t k, int64_t n) { return B.base + (k * B.stride + block.column + n); };
  for (int64_t first = 0; first < block.columns; first += kBlockColumns) {
    const int64_t end = std::min(first + kBlockColumns, block.columns);
    for (int64_t k = 0; k < K; k += step) {
      const Array next = k + step < K ? at(k + step, first) : at(0, end);
      Prefetcher prefetcher{static_cast<const char*>(next.data), (end - first) * size, B.stride * size};
      for (int64_t n = first; n < end; n += kTileN) {
        for (int64_t tile = 0; tile < tiles; ++tile) {
          const int64_t row = block.rows * tile / tiles;
          const int64_t lines = tile_lines * (tile + 1) / tiles - tile_lines * tile / tiles;
          with_constant<kTileM>(block.rows * (tile + 1) / tiles - row, [&](auto m) {
            multiply_in_place<m.value>(
                {A.data + row * A.m_stride + k, A.m_stride, 1}, R(at(k, n)), B.stride, std::min(step, K - k),
                {C + row * c_stride + n, c_stride, /*accumulate=*/k > 0}, prefetcher, lines);
          });
        }
      }
    }
  }
}

void gemv(const MatrixA& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride) {
  if (block.rows <= kMaxSweepRows)
    return with_element_type(B.base.dtype, [&](auto type) { gemv_swept(type, A, B, K, block, C, c_stride); });
  const int64_t whole = block.columns / kTileN * kTileN;
  with_element_type(B.base.dtype, [&](auto type) {
    gemv_tiled(type, A, B, K, {0, block.rows, block.column, whole}, C, c_stride);
  });
  if (whole == block.columns) return;
  const Block rest{0, block.rows, block.column + whole, block.columns - whole};
  gemm_block({floats(A.data), A.m_stride}, B, K, rest, C + whole, c_stride);
}

}  // namespace

constexpr FormatKernels kRowMajor = {read_rows, read_strips, gemv, kMaxGemvRows, nullptr};

}  // namespace pf::cpu::PF_TARGET
