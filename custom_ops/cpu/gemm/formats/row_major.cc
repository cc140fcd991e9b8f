// A plain matrix: element (i, j) lies at i * stride + j. It has any float dtype, or int8 with scales.
#include "cpu/gemm/read.h"
#include "cpu/runtime/memory.h"

namespace pf::cpu::PF_TARGET {
namespace {

constexpr int kMaxGemvRows = kTileM;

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
void gemv_typed(Tag<R>, const MatrixA& A, const Matrix& B, int64_t K, const Block& block, float* C,
                int64_t c_stride) {
  const int64_t floats = block.rows * c_stride, step = k_block(K);
  const Scratch later_sums(floats);
  for (int64_t k = 0; k < K; k += step) {
    const MatrixA a{A.data + k, A.m_stride, 1};
    const R b(B.base + (k * B.stride + block.column));
    float* const sums = k == 0 ? C : later_sums;
    with_constant<kMaxGemvRows>(block.rows, [&](auto m) {
      gemv_rows<m.value>(a, b, B.stride, block.columns, std::min(step, K - k), sums, c_stride);
    });
    if (k > 0) accumulate(sums, floats, C);
  }
}

void gemv(const MatrixA& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride) {
  with_element_type(B.base.dtype, [&](auto type) { gemv_typed(type, A, B, K, block, C, c_stride); });
}

}  // namespace

constexpr FormatKernels kRowMajor = {read_rows, read_strips, gemv, kMaxGemvRows, nullptr};

}  // namespace pf::cpu::PF_TARGET
