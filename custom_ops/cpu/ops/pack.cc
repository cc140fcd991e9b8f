// Packing a weight, and unpacking it. Both go through a block of floats that stays in the second-level
// cache, so a format needs to know neither the other side's dtype nor its layout.
#include "api/pack.h"

#include <vector>

#include "cpu/gemm/format.h"
#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"

namespace pf::cpu::PF_TARGET {
namespace {

// A scale depends on its whole column, so a task packs a strip of whole columns, which it copies first:
// in the weight itself, rows a power of two apart would evict one another.
constexpr int64_t kStripFloats = 192 << 10;  // 768 KiB
// A row of a strip is at least one cache line of a 16-bit weight.
constexpr int64_t kMinStripColumns = 32, kMaxStripColumns = 128;

constexpr int64_t kUnpackRows = 128, kUnpackColumns = 256;  // 128 KiB

int64_t strip_columns(int64_t k) {
  const int64_t fitting = kStripFloats / std::max<int64_t>(k, 1);
  return std::clamp(fitting / kMinStripColumns * kMinStripColumns, kMinStripColumns, kMaxStripColumns);
}

// A transposed weight's columns are contiguous but short, and the hardware's prefetcher is slow to take up
// each. So while a piece of one panel is copied, the same piece of the next is asked for.
void read_transposed_strip(const PackArgs& a, int64_t column, int64_t columns, float* strip, int64_t stride) {
  constexpr int64_t kPieceRows = 32;
  const Matrix& weight = a.weight;
  const int64_t line = 64 / size_of(weight.base.dtype);
  for (int64_t j = 0; j < columns; j += kPanel) {
    const int64_t next_begin = column + j + kPanel, next_end = std::min(a.n, next_begin + kPanel);
    for (int64_t row = 0; row < a.k; row += kPieceRows) {
      const Block piece{row, std::min(kPieceRows, a.k - row), column + j, std::min(kPanel, columns - j)};
      for (int64_t next = next_begin; next < next_end; ++next) {
        for (int64_t i = row; i < row + piece.rows; i += line) {
          __builtin_prefetch((weight.base + (next * weight.stride + i)).data, 0, 2);
        }
      }
      kernels_for(weight).read_rows(weight, piece, strip + row * stride + j, stride);
    }
  }
}

// Magnitudes order as their bits do, with NaN above infinity. So an integer maximum keeps a NaN.
template <class Int>
PF_INLINE Int max_bits(Int a, Int b) {
  return a > b ? a : b;
}

// The largest magnitude in each column of strip[k][stride].
void find_max_abs(const float* strip, int64_t k, int64_t stride, float* max_abs) {
  for (int64_t j = 0; j < stride; j += kLanes) {
    Ints largest = {};
    for (int64_t i = 0; i < k; ++i) largest = max_bits(largest, (Ints)abs(load(strip + i * stride + j)));
    write(max_abs + j, largest);
  }
}

float largest_magnitude(const float* magnitudes, int64_t count) {
  int32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = max_bits(largest, read<int32_t>(magnitudes + i));
  return read<float>(&largest);
}

// Returns the strip's largest magnitude.
float pack_strip(const PackArgs& a, int64_t column, int64_t columns) {
  const int64_t stride = round_up(columns, kPanel);
  const Scratch strip(a.k * stride);
  if (columns < stride) std::fill_n(strip.data(), a.k * stride, 0.f);
  if (a.weight.transposed) {
    read_transposed_strip(a, column, columns, strip, stride);
  } else {
    kernels_for(a.weight).read_rows(a.weight, {0, a.k, column, columns}, strip, stride);
  }
  float max_abs[kMaxStripColumns];
  find_max_abs(strip, a.k, stride, max_abs);
  kernels_for(a.packed).pack({strip, stride, a.k, column, columns, max_abs}, a.packed);
  return largest_magnitude(max_abs, columns);
}

// to[i] = from[i], where `from` is padded to a whole vector.
template <class T>
void narrow_exactly(Tag<Row<T>>, const float* from, int64_t length, Array to) {
  T* const out = static_cast<T*>(to.data);
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) store_exactly(out + i, load(from + i));
  if (i == length) return;
  T tail[kLanes];
  store_exactly(tail, load(from + i));
  std::copy_n(tail, length - i, out + i);
}

void unpack_block(const UnpackArgs& a, const Block& block) {
  const Scratch values(kUnpackRows * kUnpackColumns);
  kernels_for(a.packed).read_rows(a.packed, block, values, kUnpackColumns);
  for (int64_t i = 0; i < block.rows; ++i) {
    const Array out = a.out + ((block.row + i) * a.n + block.column);
    with_row_type(out.dtype,
                  [&](auto type) { narrow_exactly(type, values + i * kUnpackColumns, block.columns, out); });
  }
}

}  // namespace

void pack_weight(const PackArgs& a) {
  const int64_t step = strip_columns(a.k);
  std::vector<float> strip_max(ceil_div(a.n, step));
  parallel_for(strip_max.size(), threads_for(static_cast<double>(a.k) * a.n),
               [&](int64_t i) { strip_max[i] = pack_strip(a, i * step, std::min(step, a.n - i * step)); });
  if (a.max_abs) *a.max_abs = largest_magnitude(strip_max.data(), strip_max.size());
}

void unpack_weight(const UnpackArgs& a) {
  const int64_t row_blocks = ceil_div(a.k, kUnpackRows), column_blocks = ceil_div(a.n, kUnpackColumns);
  parallel_for(row_blocks * column_blocks, threads_for(static_cast<double>(a.k) * a.n), [&](int64_t i) {
    const int64_t row = i / column_blocks * kUnpackRows, column = i % column_blocks * kUnpackColumns;
    unpack_block(a, {row, std::min(kUnpackRows, a.k - row), column, std::min(kUnpackColumns, a.n - column)});
  });
}

}  // namespace pf::cpu::PF_TARGET
