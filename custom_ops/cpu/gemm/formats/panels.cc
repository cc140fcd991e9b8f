// Panels, [ceil(N / kPanel)][K][kPanel], of float32, bfloat16, float16, or int8 with a scale per column.
// Elements are widened, and the arithmetic is float32.
#include "cpu/gemm/gemv.h"
#include "cpu/gemm/read.h"

namespace pf::cpu::PF_TARGET {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int64_t kGemvPrefetchBytes = 4096;

// A vector that starts at a multiple of kLanes stays within its panel.
struct PanelLayout {
  static PF_INLINE int64_t offset(int64_t stride, uint64_t i, uint64_t j) {
    return j / kPanel * stride + i * kPanel + j % kPanel;
  }
  static PF_INLINE int64_t adjacent_columns(int64_t) { return kPanel; }
};

// The panel that starts at `column`.
template <class T>
T* panel_at(const Matrix& matrix, int64_t column) {
  return static_cast<T*>(matrix.base.data) + column / kPanel * matrix.stride;
}

template <class T>
void read_rows(const Matrix& matrix, const Block& block, float* to, int64_t stride) {
  read_block<PanelLayout>(Tag<Row<T>>{}, matrix, block, ToRows{to, stride});
}

template <class T>
void read_strips(const Matrix& matrix, const Block& block, float* to) {
  read_block<PanelLayout>(Tag<Row<T>>{}, matrix, block, ToStrips{to, block.rows});
}

// sums += A[:, k] panel[k, :]
template <int kM, class T>
PF_INLINE void add_outer_product(const MatrixA& A, const T* panel, int64_t k,
                                 Vec (&sums)[kM][kPanelVectors]) {
  PF_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const Vec b = load(panel + k * kPanel + v * kLanes);
    PF_UNROLL for (int m = 0; m < kM; ++m) sums[m][v] += A.data[m * A.m_stride + k] * b;
  }
}

// C[kM, kPanel] = A[kM, K] panel. Where kM rows give too few independent sums, K is dealt out to chains.
template <int kM, class T>
PF_INLINE void gemv_panel(const MatrixA& A, const T* panel, int64_t K, float* C, int64_t c_stride) {
  constexpr int kUnroll = 4;
  constexpr int kChains = std::max(1, (kPanelVectors == 4 ? 2 : 4) / kM);
  constexpr int kStepBytes = kUnroll * kPanel * sizeof(T);
  Vec sums[kChains][kM][kPanelVectors] = {};

  int64_t k = 0;
  for (; k + kUnroll <= K; k += kUnroll) {
    const char* const ahead = reinterpret_cast<const char*>(panel + k * kPanel) + kGemvPrefetchBytes;
    PF_UNROLL for (int byte = 0; byte < kStepBytes; byte += 64) __builtin_prefetch(ahead + byte);
    PF_UNROLL for (int i = 0; i < kUnroll; ++i) add_outer_product(A, panel, k + i, sums[i % kChains]);
  }
  for (; k < K; ++k) add_outer_product(A, panel, k, sums[0]);

  PF_UNROLL for (int m = 0; m < kM; ++m) {
    PF_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      PF_UNROLL for (int chain = 1; chain < kChains; ++chain) sums[0][m][v] += sums[chain][m][v];
      store(C + m * c_stride + v * kLanes, sums[0][m][v]);
    }
  }
}

// Panels lie end to end, so taking them one at a time makes a task one sequential stream.
template <int kM, class T>
PF_NOINLINE void gemv_panels(const MatrixA& A, const Matrix& B, int64_t K, const Block& block, float* C,
                             int64_t c_stride) {
  for (int64_t n = 0; n < block.columns; n += kPanel) {
    gemv_panel<kM>(A, panel_at<T>(B, block.column + n), K, C + n, c_stride);
  }
}

template <class T>
void gemv(const MatrixA& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride) {
  with_constant<kMaxGemvRows>(block.rows,
                              [&](auto m) { gemv_panels<m.value, T>(A, B, K, block, C, c_stride); });
  scale_columns(B, block, C, c_stride);
}

template <class T>
void pack_floats(const WeightColumns& from, const Matrix& packed) {
  const int64_t K = from.K, stride = from.stride;
  for (int64_t n = 0; n < from.columns; n += kPanel) {
    const float* const source = from.data + n;
    T* const panel = panel_at<T>(packed, from.column + n);
    for (int64_t k = 0; k < K; ++k) {
      PF_UNROLL for (int j = 0; j < kPanel; j += kLanes) {
        store_exactly(panel + k * kPanel + j, load(source + k * stride + j));
      }
    }
  }
}

// x / scale, rounded to nearest even. A subnormal scale is coarse enough to put the quotient past 127.
// A quotient that is NaN gives 0.
PF_INLINE Ints quantize(Vec x, Vec scale) {
  constexpr float kRounder = 0x1.8p23f;  // adding it rounds to an integer, and leaves that in the lowest bits
  const Vec quotient = x / scale;
  const Vec clamped = min(splat(127), max(splat(-127), quotient));
  const Ints rounded = (Ints)(clamped + kRounder) - (Ints)splat(kRounder);
  return quotient == quotient ? rounded : Ints{};
}

// scale = max |column| / 127. Both divisions are true ones: a reciprocal would change the last bit.
void pack_int8(const WeightColumns& from, const Matrix& packed) {
  const int64_t K = from.K, stride = from.stride;
  float* const scales = const_cast<float*>(packed.scales) + from.column;
  for (int64_t n = 0; n < from.columns; ++n) scales[n] = from.max_abs[n] / 127;

  for (int64_t n = 0; n < from.columns; n += kPanel) {
    Vec divisors[kPanelVectors];
    PF_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const Vec scale = load(from.max_abs + n + v * kLanes) / 127;
      divisors[v] = scale == 0 ? splat(1) : scale;  // such a column rounds to zeros
    }
    const float* const source = from.data + n;
    int8_t* const panel = panel_at<int8_t>(packed, from.column + n);
    for (int64_t k = 0; k < K; ++k) {
      PF_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Vec x = load(source + k * stride + v * kLanes);
        store_bytes(panel + k * kPanel + v * kLanes, quantize(x, divisors[v]));
      }
    }
  }
}

template <class T>
constexpr FormatKernels panels_of(decltype(FormatKernels::pack) pack) {
  return {read_rows<T>, read_strips<T>, gemv<T>, pack};
}

}  // namespace

constexpr FormatKernels kFloat32Panels = panels_of<float>(pack_floats<float>);
constexpr FormatKernels kBFloat16Panels = panels_of<BFloat16>(pack_floats<BFloat16>);
constexpr FormatKernels kFloat16Panels = panels_of<Float16>(pack_floats<Float16>);
constexpr FormatKernels kInt8Panels = panels_of<int8_t>(pack_int8);

}  // namespace pf::cpu::PF_TARGET
