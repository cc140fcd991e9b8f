// int8 and bfloat16 on AMX. A tile register holds 16 rows of 64 bytes: 16 steps of A, of a panel, or 16 x 16
// sums. Registers 0 to 3 are a 2 x 2 square of sums, 4 and 5 its rows of A, and 6 and 7 its panels.
#include <immintrin.h>

#include "cpu/units/register_tiles.h"

namespace pf::cpu {
namespace {

constexpr int64_t kSide = 16;  // a tile's rows, columns and steps
using Ints = Vector<int32_t, kSide>;
using Floats = Vector<float, kSide>;

// GCC 12's tile intrinsics do not declare all the memory that they touch.
PF_INLINE void order_memory() { asm volatile("" ::: "memory"); }

// The configuration belongs to the thread, and oneDNN changes it on the same threads. So each product loads
// it.
struct TileRegisters {
  TileRegisters() {
    struct alignas(64) Configuration {
      uint8_t palette, start_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    static constexpr Configuration kFull{
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&kFull);
  }
  ~TileRegisters() { _tile_release(); }
};

// An intrinsic takes its registers' numbers as literals.
#define PF_MULTIPLY_TILES(c, a, b) \
  do {                             \
    if constexpr (kInt8) {         \
      _tile_dpbsud(c, a, b);       \
    } else {                       \
      _tile_dpbf16ps(c, a, b);     \
    }                              \
  } while (false)

// Up to 32 rows by two panels.
struct Square {
  int64_t row, rows, panel, panels;
  int64_t prefetch_bytes;  // of the next two panels, for each 16 steps
  const char* ahead;
};

struct alignas(64) SquareSums {
  int32_t words[2 * kSide][2 * kSide];
};

// sums = the square's products over steps [begin, end)
template <bool kInt8>
PF_INLINE void sum_square(const Product& p, Square& square, int64_t begin, int64_t end, SquareSums& sums) {
  constexpr int64_t kStride = sizeof sums.words[0];
  const bool tall = square.rows > kSide, wide = square.panels > 1;
  const char* const a = p.a + square.row * p.a_stride;
  const char* const b = p.b + square.panel * p.panel_bytes;
  order_memory();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t step = begin; step < end; step += kSide) {
    _tile_loadd(4, a + step * kWordBytes, p.a_stride);
    _tile_loadd(6, b + step * kStepBytes, kStepBytes);
    PF_MULTIPLY_TILES(0, 4, 6);
    if (wide) {
      _tile_loadd(7, b + p.panel_bytes + step * kStepBytes, kStepBytes);
      PF_MULTIPLY_TILES(1, 4, 7);
    }
    if (tall) {
      _tile_loadd(5, a + kSide * p.a_stride + step * kWordBytes, p.a_stride);
      PF_MULTIPLY_TILES(2, 5, 6);
    }
    if (tall && wide) PF_MULTIPLY_TILES(3, 5, 7);
    for (int64_t byte = 0; byte < square.prefetch_bytes; byte += 64)
      __builtin_prefetch(square.ahead + byte, 0, 2);
    square.ahead += square.prefetch_bytes;
  }
  _tile_stored(0, &sums.words[0][0], kStride);
  if (wide) _tile_stored(1, &sums.words[0][kSide], kStride);
  if (tall) _tile_stored(2, &sums.words[kSide][0], kStride);
  if (tall && wide) _tile_stored(3, &sums.words[kSide][kSide], kStride);
  order_memory();
}

// int8 leaves the registers after each group, for its scales; bfloat16 only at the end.
template <bool kInt8>
void multiply_square(const Product& p, Square& square) {
  const int64_t run = kInt8 ? kGroupSteps : p.steps;
  SquareSums sums;
  for (int64_t step = 0; step < p.steps; step += run) {
    sum_square<kInt8>(p, square, step, step + run < p.steps ? step + run : p.steps, sums);
    for (int64_t m = 0; m < square.rows; ++m) {
      for (int64_t panel = 0; panel < square.panels; ++panel) {
        float* const c = p.c + (square.row + m) * p.c_stride + (square.panel + panel) * kSide;
        const Floats before = p.accumulate || step > 0 ? read<Floats>(c) : Floats{};
        const Ints sum = read<Ints>(&sums.words[m][panel * kSide]);
        if constexpr (kInt8) {
          const GroupScale group = p.scales[(square.row + m) * p.scales_stride + step / kGroupSteps];
          write(c, add_scaled(before, group.scale, sum + group.offset));
        } else {
          write(c, before + (Floats)sum);
        }
      }
    }
  }
}

template <bool kInt8>
void multiply_squares(const Product& p) {
  const TileRegisters registers;
  const int64_t squares = (p.rows + 2 * kSide - 1) / (2 * kSide);
  Square square{};
  square.prefetch_bytes = (2 * kSide + squares - 1) / squares * kStepBytes;
  for (square.panel = 0; square.panel < p.panels; square.panel += 2) {
    square.panels = square.panel + 1 < p.panels ? 2 : 1;
    square.ahead = p.b + (square.panel + 2) * p.panel_bytes;
    for (square.row = 0; square.row < p.rows; square.row += 2 * kSide) {
      square.rows = p.rows - square.row < 2 * kSide ? p.rows - square.row : 2 * kSide;
      multiply_square<kInt8>(p, square);
    }
  }
}

}  // namespace

constexpr Unit kAmxInt8{"amx", kSide, multiply_squares<true>};
constexpr Unit kAmxBFloat16{"amx", kSide, multiply_squares<false>};

}  // namespace pf::cpu
