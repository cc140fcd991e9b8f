// Panels, [ceil(N / kPanel)][K][kPanel], of float32, bfloat16, float16, or int8 with a scale per column.
// Elements are widened, and the arithmetic is float32.
#include "cpu/gemm/panel_walk.h"
#include "cpu/gemm/quantize.h"
#include "cpu/gemm/read.h"

namespace pf::cpu::PF_TARGET {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int64_t kMaxGemvRows = 96;  // past this, widening B once into strips is the cheaper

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

// Tiles of C = A B that widen B in registers.
template <class T>
struct WideningTiles {
  MatrixA A;
  int64_t panel_stride;
  float* C;
  int64_t c_stride;

  template <int kM, int kPanels>
  PF_NOINLINE void run(const Tile& tile) const {
    constexpr int kVectors = kPanels * kPanelVectors;
    constexpr int kLineSteps = 64 / (kPanel * sizeof(T));
    constexpr int kLocality = kM == 1 ? 3 : 2;  // one row reads B once, so the first-level cache has room
    const int64_t a_stride = A.m_stride, b_stride = panel_stride, advance = tile.advance * kLineSteps;
    const float* a = A.data + tile.row * a_stride + tile.step;
    const T* b = reinterpret_cast<const T*>(tile.b);
    const char* ahead = tile.ahead;

    Vec sums[kM][kVectors];
    PF_UNROLL for (int m = 0; m < kM; ++m) {
      PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = Vec{};
    }
    int64_t steps = tile.steps;
    for (; steps >= kLineSteps; steps -= kLineSteps) {
      PF_UNROLL for (int p = 0; p < kPanels; ++p)
          __builtin_prefetch(ahead + p * b_stride * sizeof(T), 0, kLocality);
      ahead += advance;
      PF_UNROLL for (int i = 0; i < kLineSteps; ++i) add_outer_product(a, a_stride, b, b_stride, sums);
    }
    for (; steps > 0; --steps) add_outer_product(a, a_stride, b, b_stride, sums);

    float* const c = C + tile.row * c_stride + tile.panel * kPanel;
    const bool accumulate = tile.step > 0;
    PF_UNROLL for (int m = 0; m < kM; ++m) {
      PF_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* const out = c + m * c_stride + v * kLanes;
        store(out, accumulate ? sums[m][v] + load(out) : sums[m][v]);
      }
    }
  }

  // One step of K, past which it moves a and b.
  template <int kM, int kVectors>
  static PF_INLINE void add_outer_product(const float*& a, int64_t a_stride, const T*& b, int64_t b_stride,
                                          Vec (&sums)[kM][kVectors]) {
    Vec b_row[kVectors];
    PF_UNROLL for (int v = 0; v < kVectors; ++v) b_row[v] =
        load(b + v / kPanelVectors * b_stride + v % kPanelVectors * kLanes);
    PF_UNROLL for (int m = 0; m < kM; ++m) {
      const Vec a_element = splat(a[m * a_stride]);
      PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] += a_element * b_row[v];
    }
    a += 1;
    b += kPanel;
  }
};

// A sum is one chain, so where few rows leave registers free, more panels supply the independent ones.
template <class T>
void gemv(const MatrixA& A, const Matrix& B, int64_t K, const Block& block, float* C, int64_t c_stride) {
  const WideningTiles<T> tiles{A, B.stride, C, c_stride};
  const PanelWalk walk{reinterpret_cast<const char*>(panel_at<T>(B, block.column)),
                       B.stride * int64_t{sizeof(T)},
                       kPanel * sizeof(T),
                       block.rows,
                       ceil_div(block.columns, kPanel),
                       K,
                       k_block(K)};
  if constexpr (kLanes == 16) {
    if (block.rows == 1 && sizeof(T) > 1)
      return walk_panels<1, 2>(tiles, walk);  // fewer streams read quicker
    walk_panels<kTileM, 4>(tiles, walk);
  } else if (block.rows == 1) {
    walk_panels<1, 8 / kPanelVectors>(tiles, walk);
  } else {
    walk_panels<12 / kPanelVectors, 1>(tiles, walk);
  }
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

void pack_int8(const WeightColumns& from, const Matrix& packed) {
  const int64_t K = from.K, stride = from.stride;
  store_column_scales(from, packed);
  for (int64_t n = 0; n < from.columns; n += kPanel) {
    Vec divisors[kPanelVectors];
    PF_UNROLL for (int v = 0; v < kPanelVectors; ++v) divisors[v] = column_divisors(from, n + v * kLanes);
    const float* const source = from.data + n;
    int8_t* const panel = panel_at<int8_t>(packed, from.column + n);
    for (int64_t k = 0; k < K; ++k) {
      PF_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Vec x = load(source + k * stride + v * kLanes);
        store_bytes(panel + k * kPanel + v * kLanes, quantize_weights(x, divisors[v]));
      }
    }
  }
}

template <class T>
constexpr FormatKernels panels_of(decltype(FormatKernels::pack) pack) {
  return {read_rows<T>, read_strips<T>, gemv<T>, kMaxGemvRows, pack};
}

}  // namespace

constexpr FormatKernels kFloat32Panels = panels_of<float>(pack_floats<float>);
constexpr FormatKernels kBFloat16Panels = panels_of<BFloat16>(pack_floats<BFloat16>);
constexpr FormatKernels kFloat16Panels = panels_of<Float16>(pack_floats<Float16>);
constexpr FormatKernels kInt8Panels = panels_of<int8_t>(pack_int8);

}  // namespace pf::cpu::PF_TARGET
