// The kernels of the units that work on vector registers. A unit supplies a type with
//   kLanes, kRows, kPanels    words in a vector, and the tile that fits its registers
//   add_products(sums, s)     sums[row][vector] += the products over the steps `s`
//   kUnsignedB                int8 only: whether those took B as it is stored, 128 too large
#pragma once

#include <cstring>

#include "cpu/gemm/panel_walk.h"
#include "cpu/simd/attributes.h"
#include "cpu/units/unit.h"

namespace pf::cpu {
namespace {  // each unit compiles these with its own flags

// Plain vector types: GCC 12 spills an array of __m512i to the stack.
template <class T, int kLanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kLanes)));
};
template <class T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;

template <class V>
PF_INLINE V read(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
PF_INLINE void write(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

// sum + scale * x, rounded once. Left to itself, the compiler fuses this in some tile sizes and not in
// others.
template <class Floats, class Ints>
PF_INLINE Floats add_scaled(Floats sum, float scale, Ints x) {
  const Floats wide = __builtin_convertvector(x, Floats);
  Floats result;
  for (size_t i = 0; i < sizeof sum / sizeof scale; ++i) result[i] = __builtin_fmaf(scale, wide[i], sum[i]);
  return result;
}

// Hides a pointer's value. GCC would else work out every address of a tile ahead, and spill them all.
template <class T>
PF_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// A tile's operands over a run of steps. One of a few tiles asks for some of the next block of B at every
// step. One of many has so small a share that it asks before the run, which saves a tenth of its time.
template <bool kPrefetchesEachStep>
struct Steps {
  const char *a, *b, *ahead;
  int64_t a_stride, panel_bytes, advance, count;

  Steps(const Product& p, const Tile& tile)
      : a(p.a + tile.row * p.a_stride + tile.step * kWordBytes),
        b(tile.b),
        ahead(tile.ahead),
        a_stride(p.a_stride),
        panel_bytes(p.panel_bytes),
        advance(tile.advance),
        count(tile.steps) {}

  // Vector v of the strip's columns, `step` steps on.
  template <class Words>
  PF_INLINE Words b_vector(int v, int step = 0) const {
    constexpr int kPanelVectors = kStepBytes / sizeof(Words);
    return read<Words>(b + v / kPanelVectors * panel_bytes + v % kPanelVectors * sizeof(Words) +
                       step * kStepBytes);
  }

  template <int kPanels>
  PF_INLINE void begin_run(int64_t steps) {
    count = steps;
    if constexpr (kPrefetchesEachStep) return;
    for (int64_t byte = 0; byte < steps * advance; byte += kStepBytes) prefetch<kPanels>(ahead + byte);
    ahead += steps * advance;
  }

  template <int kPanels>
  PF_INLINE void next() {
    if constexpr (kPrefetchesEachStep) {
      prefetch<kPanels>(ahead);
      ahead += advance;
    }
    a += kWordBytes;
    b += kStepBytes;
    --count;
  }

  template <int kPanels>
  PF_INLINE void prefetch(const char* line) const {
    PF_UNROLL for (int panel = 0; panel < kPanels; ++panel)
        __builtin_prefetch(line + panel * panel_bytes, 0, 2);
  }
};

// add_products for an instruction that gives each lane the dot product of two words. Dot::prepare does the
// work on a vector of B that all rows share.
template <class Dot, class Sum, int kRows, int kVectors, class Steps>
PF_INLINE void add_outer_products(Sum (&sums)[kRows][kVectors], Steps& s) {
  using Words = Vector<int32_t, Dot::kLanes>;
  do {
    decltype(Dot::prepare(Words{})) b[kVectors];
    PF_UNROLL for (int v = 0; v < kVectors; ++v) b[v] = Dot::prepare(s.template b_vector<Words>(v));
    PF_UNROLL for (int m = 0; m < kRows; ++m) {
      const Words a = Words{} + read<int32_t>(s.a + m * s.a_stride);
      PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = Dot::add(sums[m][v], a, b[v]);
    }
    s.template next<kVectors * Dot::kLanes / 16>();
  } while (s.count);
}

// Sums are exact in int32 within a group; then C += scale * sum. So every int8 unit gives the same bits.
template <class Instructions, class Steps>
struct Int8Tiles {
  static constexpr int kLanes = Instructions::kLanes;
  using Ints = Vector<int32_t, kLanes>;
  using Floats = Vector<float, kLanes>;

  const Product& p;

  template <int kRows, int kPanels>
  PF_NOINLINE void run(const Tile& tile) const {
    constexpr int kVectors = kPanels * 16 / kLanes;
    const int64_t c_stride = p.c_stride, scales_stride = p.scales_stride;
    float* const c = p.c + tile.row * c_stride + tile.panel * 16;
    const GroupScale* group = p.scales + tile.row * scales_stride + tile.step / kGroupSteps;
    if (!p.accumulate && tile.step == 0) {
      float* row = c;
      PF_UNROLL for (int m = 0; m < kRows; ++m, row = opaque(row + c_stride)) {
        PF_UNROLL for (int v = 0; v < kVectors; ++v) write(row + v * kLanes, Floats{});
      }
    }
    Steps steps(p, tile);
    for (int64_t left = tile.steps; left > 0; left -= kGroupSteps, ++group) {
      Ints sums[kRows][kVectors];
      const GroupScale* own = group;
      PF_UNROLL for (int m = 0; m < kRows; ++m, own = opaque(own + scales_stride)) {
        const int32_t offset = Instructions::kUnsignedB ? own->offset : 0;
        PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = Ints{} + offset;
      }
      steps.template begin_run<kPanels>(left < kGroupSteps ? left : kGroupSteps);
      Instructions::add_products(sums, steps);
      float* row = opaque(c);
      own = opaque(group);
      PF_UNROLL for (int m = 0; m < kRows;
                     ++m, row = opaque(row + c_stride), own = opaque(own + scales_stride)) {
        const float scale = own->scale;
        PF_UNROLL for (int v = 0; v < kVectors; ++v)
            write(row + v * kLanes, add_scaled(read<Floats>(row + v * kLanes), scale, sums[m][v]));
      }
    }
  }
};

// Each sum is one chain along K, which a block picks up from C.
template <class Instructions, class Steps>
struct BFloat16Tiles {
  static constexpr int kLanes = Instructions::kLanes;
  using Floats = Vector<float, kLanes>;

  const Product& p;

  template <int kRows, int kPanels>
  PF_NOINLINE void run(const Tile& tile) const {
    constexpr int kVectors = kPanels * 16 / kLanes;
    const int64_t c_stride = p.c_stride;
    float* const c = p.c + tile.row * c_stride + tile.panel * 16;
    Floats sums[kRows][kVectors];
    PF_UNROLL for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Floats{};
    if (p.accumulate || tile.step > 0) {
      const float* row = c;
      PF_UNROLL for (int m = 0; m < kRows; ++m, row = opaque(row + c_stride)) {
        PF_UNROLL for (int v = 0; v < kVectors; ++v) sums[m][v] = read<Floats>(row + v * kLanes);
      }
    }
    Steps steps(p, tile);
    steps.template begin_run<kPanels>(tile.steps);
    Instructions::add_products(sums, steps);
    float* row = opaque(c);
    PF_UNROLL for (int m = 0; m < kRows; ++m, row = opaque(row + c_stride)) {
      PF_UNROLL for (int v = 0; v < kVectors; ++v) write(row + v * kLanes, sums[m][v]);
    }
  }
};

template <template <class, class> class Tiles, class Instructions>
void multiply(const Product& p) {
  constexpr int kRows = Instructions::kRows, kPanels = Instructions::kPanels;
  constexpr int64_t kBlockSteps = 3 * kGroupSteps * 4 / kPanels;  // 24 KiB of B, and whole groups
  const PanelWalk walk{p.b, p.panel_bytes, kStepBytes, p.rows, p.panels, p.steps, kBlockSteps};
  if (p.rows > 7 * kRows) {
    walk_panels<kRows, kPanels>(Tiles<Instructions, Steps<false>>{p}, walk);
  } else {
    walk_panels<kRows, kPanels>(Tiles<Instructions, Steps<true>>{p}, walk);
  }
}

}  // namespace
}  // namespace pf::cpu
