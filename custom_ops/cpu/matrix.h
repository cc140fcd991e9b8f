// Reading a Matrix, however it is stored, as floats.
#pragma once

#include "cpu/gemm.h"

namespace pf::cpu::PF_ISA {

template <class Body>
PF_INLINE void with_weight_type(DType dtype, Body body) {
  dtype == DType::kInt8 ? body(Tag<Row<int8_t>>{}) : with_row_type(dtype, body);
}

// Where stored element (i, j) lies. A vector that starts at a multiple of kLanes stays within its panel.
PF_INLINE int64_t stored_offset(const Matrix& m, uint64_t i, uint64_t j) {
  return m.packed ? j / kPanel * m.stride + i * kPanel + j % kPanel : i * m.stride + j;
}

struct Block {
  int64_t row, rows, column, columns;  // row and column are multiples of kLanes
};

// Passes a block to put(i, j, vector), which gets columns j to j + kLanes of row i, zero past the block.
// Memory is walked in the order in which it is stored.
template <class Put>
PF_INLINE void read_block(const Matrix& matrix, const Block& block, Put put) {
  with_weight_type(matrix.base.dtype, [m = matrix, b = block, put](auto tag) {
    const typename decltype(tag)::Type data(m.base);
    const auto stored = [&](int64_t i, int64_t j, auto lanes) PF_LAMBDA {
      const Vec x = data.load(stored_offset(m, i, j), lanes);
      return m.scales ? x * Row<float>(floats(m.scales)).load(j, lanes) : x;
    };
    if (m.transposed) {
      for (int64_t j = 0; j < b.columns; j += kLanes) {
        for_each_vector(b.rows, [&](int64_t i, auto lanes) PF_LAMBDA {
          Vec square[kLanes];
          PF_UNROLL for (int r = 0; r < kLanes; ++r) square[r] =
              j + r < b.columns ? stored(b.column + j + r, b.row + i, lanes) : Vec{};
          transpose(square);
          PF_UNROLL for (int r = 0; r < kLanes; ++r) {
            if (i + r < b.rows) put(i + r, j, square[r]);
          }
        });
      }
      return;
    }
    const int64_t run = m.packed ? kPanel : b.columns;  // columns that lie side by side
    for (int64_t first = 0; first < b.columns; first += run) {
      for (int64_t i = 0; i < b.rows; ++i) {
        for_each_vector(std::min(run, b.columns - first), [&](int64_t j, auto lanes) PF_LAMBDA {
          __builtin_prefetch(data.data +
                             stored_offset(m, b.row + std::min(i + 8, b.rows - 1), b.column + first + j));
          put(i, first + j, stored(b.row + i, b.column + first + j, lanes));
        });
      }
    }
  });
}

inline bool is_plain_floats(const Matrix& m) {
  return m.base.dtype == DType::kFloat32 && !m.packed && !m.transposed;
}

// A block as a left operand: where it lies if it can be read there, else copied with rows `stride` apart.
inline Left as_left(const Matrix& m, const Block& b, float* scratch, int64_t stride) {
  if (is_plain_floats(m))
    return {static_cast<const float*>(m.base.data) + stored_offset(m, b.row, b.column), m.stride, 1};
  read_block(m, b, [=](int64_t i, int64_t j, Vec x) PF_LAMBDA { store(scratch + i * stride + j, x); });
  return {scratch, stride, 1};
}

// A block as right operands: [columns / kTileWidth][rows][kTileWidth].
inline void as_strips(const Matrix& m, const Block& b, float* strips) {
  read_block(m, b, [=, rows = b.rows](uint64_t i, uint64_t j, Vec x) PF_LAMBDA {
    store(strips + (j / kTileWidth * rows + i) * kTileWidth + j % kTileWidth, x);
  });
}

}  // namespace pf::cpu::PF_ISA
