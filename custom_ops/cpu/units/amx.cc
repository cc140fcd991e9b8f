// int8 and bfloat16 on AMX. A tile register holds 16 rows of 64 bytes: 16 steps of A, of a panel, or 16 x 16
// sums. Registers 0 to 3 are a 2 x 2 square of sums, 4 and 5 its rows of A, and 6 and 7 its panels.
#include <immintrin.h>

#include "cpu/units/register_tiles.h"

namespace pf::cpu {
namespace {

constexpr int64_t kSide = 16;  // a tile's rows, columns and steps
using Ints = Vector<int32_t, kSide>;
using Floats = Vector<float, kSide>;

constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// GCC 12's tile intrinsics do not declare all the memory that they touch.
PF_INLINE void order_memory() { asm volatile("" ::: "memory"); }

// The configuration belongs to the thread, and oneDNN changes it on the same threads. So each product loads
// it. That takes as long as a dozen tile products, so only a lone square gets tiles of its own height.
struct TileRegisters {
  explicit TileRegisters(int64_t rows) {
    struct alignas(64) Configuration {
      uint8_t palette, start_row, reserved[14];
      uint16_t row_bytes[16];
      uint8_t rows[16];
    };
    const uint8_t upper = lesser(rows, kSide), lower = rows > kSide ? lesser(rows - kSide, kSide) : 1;
    const Configuration configuration{
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {upper, upper, lower, lower, upper, lower, 16, 16}};
    asm volatile("" : : "r"(&configuration) : "memory");
    _tile_loadconfig(&configuration);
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

// A tall A passes through the first-level cache, and leaves the panels there.
#define PF_LOAD_A(tile, from)                     \
  do {                                            \
    if (p.rows > 6 * kSide) {                     \
      _tile_stream_loadd(tile, from, p.a_stride); \
    } else {                                      \
      _tile_loadd(tile, from, p.a_stride);        \
    }                                             \
  } while (false)

// Up to 32 rows by two panels of C.
struct Square {
  int64_t row, rows, panel, panels;
  const char* ahead;       // its share of the next two panels,
  int64_t prefetch_bytes;  // of which it asks for this much of each with every 16 steps

  bool tall() const { return rows > kSide; }
  bool wide() const { return panels > 1; }
  float* in_c(const Product& p) const { return p.c + row * p.c_stride + panel * kSide; }
};

// Two panels meet every square of rows before the next two do.
template <class Body>
PF_INLINE void for_each_square(const Product& p, Body body) {
  const int64_t squares = (p.rows + 2 * kSide - 1) / (2 * kSide);
  const int64_t share = (kSide + squares - 1) / squares * kStepBytes;
  for (int64_t panel = 0; panel < p.panels; panel += 2) {
    const char* ahead = p.b + (panel + 2) * p.panel_bytes;
    const int64_t prefetch_bytes = panel + 2 < p.panels || p.continues ? share : 0;
    for (int64_t row = 0; row < p.rows; row += 2 * kSide) {
      body(Square{row, lesser(p.rows - row, 2 * kSide), panel, lesser(p.panels - panel, 2), ahead,
                  prefetch_bytes});
      ahead += p.steps / kSide * prefetch_bytes;
    }
  }
}

PF_INLINE void zero_sums() {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

PF_INLINE void load_sums(const Square& square, const float* from, int64_t stride) {
  const int64_t bytes = stride * kWordBytes;
  order_memory();
  _tile_loadd(0, from, bytes);
  if (square.wide()) _tile_loadd(1, from + kSide, bytes);
  if (square.tall()) _tile_loadd(2, from + kSide * stride, bytes);
  if (square.tall() && square.wide()) _tile_loadd(3, from + kSide * stride + kSide, bytes);
}

PF_INLINE void store_sums(const Square& square, float* to, int64_t stride) {
  const int64_t bytes = stride * kWordBytes;
  order_memory();
  _tile_stored(0, to, bytes);
  if (square.wide()) _tile_stored(1, to + kSide, bytes);
  if (square.tall()) _tile_stored(2, to + kSide * stride, bytes);
  if (square.tall() && square.wide()) _tile_stored(3, to + kSide * stride + kSide, bytes);
  order_memory();
}

// sums += the products over 16 steps
template <bool kInt8>
PF_INLINE void add_products(const Product& p, const Square& square, int64_t step) {
  const char* const a = p.a + square.row * p.a_stride + step * kWordBytes;
  const char* const b = p.b + square.panel * p.panel_bytes + step * kStepBytes;
  PF_LOAD_A(4, a);
  _tile_loadd(6, b, kStepBytes);
  PF_MULTIPLY_TILES(0, 4, 6);
  if (square.wide()) {
    _tile_loadd(7, b + p.panel_bytes, kStepBytes);
    PF_MULTIPLY_TILES(1, 4, 7);
  }
  if (square.tall()) {
    PF_LOAD_A(5, a + kSide * p.a_stride);
    PF_MULTIPLY_TILES(2, 5, 6);
    if (square.wide()) PF_MULTIPLY_TILES(3, 5, 7);
  }
  const char* const ahead = square.ahead + step / kSide * square.prefetch_bytes;
  for (int64_t byte = 0; byte < square.prefetch_bytes; byte += 64) {
    __builtin_prefetch(ahead + byte, 0, 2);
    __builtin_prefetch(ahead + p.panel_bytes + byte, 0, 2);
  }
}

struct alignas(64) SquareBuffer {
  static constexpr int64_t kStride = 2 * kSide;
  float words[2 * kSide * kStride];
};

void copy_square(const Square& square, const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  for (int64_t m = 0; m < square.rows; ++m) {
    for (int64_t n = 0; n < square.panels * kSide; n += kSide)
      write(to + m * to_stride + n, read<Floats>(from + m * from_stride + n));
  }
}

// The sums go straight to C, except where their tiles would overhang it.
void multiply_bfloat16(const Product& product) {
  const Product p = product;  // a copy, which order_memory leaves in registers
  const TileRegisters registers(p.rows);
  SquareBuffer buffer;
  for_each_square(p, [&](const Square& square) PF_LAMBDA {
    const bool overhangs = square.row > 0 && square.rows % kSide;
    float* const sums = overhangs ? buffer.words : square.in_c(p);
    const int64_t stride = overhangs ? buffer.kStride : p.c_stride;
    if (p.accumulate && overhangs) copy_square(square, square.in_c(p), p.c_stride, sums, stride);
    p.accumulate ? load_sums(square, sums, stride) : zero_sums();
    for (int64_t step = 0; step < p.steps; step += kSide) add_products<false>(p, square, step);
    store_sums(square, sums, stride);
    if (overhangs) copy_square(square, sums, stride, square.in_c(p), p.c_stride);
  });
}

// One group's exact sums, which wait for C += scale * sum.
struct GroupSums {
  SquareBuffer sums;
  Square square{};
  int64_t group = 0;

  template <bool kWide, bool kAccumulate>
  PF_INLINE void add_rows(const Product& p, int64_t begin, int64_t end) const {
    float* c = square.in_c(p) + begin * p.c_stride;
    const GroupScale* scales = p.scales + (square.row + begin) * p.scales_stride + group;
    for (int64_t m = begin; m < end; ++m, c += p.c_stride, scales += p.scales_stride) {
      const GroupScale scale = *scales;
      PF_UNROLL for (int n = 0; n <= kWide * kSide; n += kSide) {
        const Ints sum = read<Ints>(sums.words + m * sums.kStride + n) + scale.offset;
        write(c + n, add_scaled(kAccumulate ? read<Floats>(c + n) : Floats{}, scale.scale, sum));
      }
    }
  }

  // The rows of the upper tiles (0) or the lower ones (1).
  PF_INLINE void add_to_c(const Product& p, int half) const {
    const int64_t begin = half * kSide, end = lesser(begin + kSide, square.rows);
    if (p.accumulate || group > 0) {
      square.wide() ? add_rows<true, true>(p, begin, end) : add_rows<false, true>(p, begin, end);
    } else {
      square.wide() ? add_rows<true, false>(p, begin, end) : add_rows<false, false>(p, begin, end);
    }
  }
};

// A group is two runs of 16 steps. The vector units scale half of the last group's sums during each.
void multiply_int8(const Product& product) {
  static_assert(kGroupSteps == 2 * kSide);
  const Product p = product;
  const TileRegisters registers(p.rows);
  GroupSums last;
  order_memory();
  for_each_square(p, [&](const Square& square) PF_LAMBDA {
    for (int64_t step = 0; step < p.steps; step += kGroupSteps) {
      zero_sums();
      add_products<true>(p, square, step);
      last.add_to_c(p, 0);
      if (step + kSide < p.steps) add_products<true>(p, square, step + kSide);
      last.add_to_c(p, 1);
      store_sums(square, last.sums.words, last.sums.kStride);
      last.square = square;
      last.group = step / kGroupSteps;
    }
  });
  last.add_to_c(p, 0);
  last.add_to_c(p, 1);
}

}  // namespace

// Every CPU with AMX has 2 MiB of second-level cache a core.
constexpr RowBlocks kRowBlocks{2 * kSide, 256, 896 << 10};
constexpr Unit kAmxInt8{"amx", kSide, multiply_int8, kRowBlocks};
constexpr Unit kAmxBFloat16{"amx", kSide, multiply_bfloat16, kRowBlocks};

}  // namespace pf::cpu
