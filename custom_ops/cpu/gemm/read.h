// Copying a block of a matrix as floats, for the formats in which a vector's columns lie side by side.
// Memory is walked in the order in which it is stored.
#pragma once

#include "cpu/gemm/format.h"

namespace pf::cpu::PF_TARGET {

// A matrix as it is stored, ignoring `transposed`. Its Layout provides:
//   offset(stride, i, j)         where element (i, j) lies
//   adjacent_columns(columns)    how many of a block's columns lie side by side
template <class Layout, class R>
struct StoredMatrix {
  R elements;
  int64_t stride;
  const float* scales;

  explicit StoredMatrix(const Matrix& matrix)
      : elements(matrix.base), stride(matrix.stride), scales(matrix.scales) {}

  template <class Lanes>
  PF_INLINE Vec load(int64_t i, int64_t j, Lanes lanes) const {
    const Vec x = elements.load(Layout::offset(stride, i, j), lanes);
    return scales ? x * Row<float>(floats(scales)).load(j, lanes) : x;
  }

  PF_INLINE void prefetch(int64_t i, int64_t j) const {
    __builtin_prefetch(elements.data + Layout::offset(stride, i, j));
  }
};

// A destination's put(i, j, x) takes columns j to j + kLanes of the block's row i, zero past the block.
struct ToRows {
  float* data;
  int64_t stride;

  PF_INLINE void put(int64_t i, int64_t j, Vec x) const { store(data + i * stride + j, x); }
};

struct ToStrips {
  float* data;  // [columns / kTileN][rows][kTileN]
  int64_t rows;

  PF_INLINE void put(uint64_t i, uint64_t j, Vec x) const {
    store(data + (j / kTileN * rows + i) * kTileN + j % kTileN, x);
  }
};

template <class Layout, class R, class Destination>
PF_INLINE void copy_block(StoredMatrix<Layout, R> from, Block block, Destination to) {
  constexpr int64_t kPrefetchRows = 8;
  const int64_t run = Layout::adjacent_columns(block.columns);
  for (int64_t first = 0; first < block.columns; first += run) {
    for (int64_t i = 0; i < block.rows; ++i) {
      const int64_t ahead = std::min(i + kPrefetchRows, block.rows - 1);
      for_each_vector(std::min(run, block.columns - first), [&](int64_t j, auto lanes) PF_LAMBDA {
        from.prefetch(block.row + ahead, block.column + first + j);
        to.put(i, first + j, from.load(block.row + i, block.column + first + j, lanes));
      });
    }
  }
}

// The block's columns are stored rows. Squares of kLanes x kLanes are turned in registers.
template <class Layout, class R, class Destination>
PF_INLINE void copy_transposed_block(StoredMatrix<Layout, R> from, Block block, Destination to) {
  for (int64_t j = 0; j < block.columns; j += kLanes) {
    for_each_vector(block.rows, [&](int64_t i, auto lanes) PF_LAMBDA {
      Vec square[kLanes];
      PF_UNROLL for (int r = 0; r < kLanes; ++r) {
        square[r] = j + r < block.columns ? from.load(block.column + j + r, block.row + i, lanes) : Vec{};
      }
      transpose(square);
      PF_UNROLL for (int r = 0; r < kLanes; ++r) {
        if (i + r < block.rows) to.put(i + r, j, square[r]);
      }
    });
  }
}

template <class Layout, class R, class Destination>
void read_block(Tag<R>, const Matrix& matrix, const Block& block, Destination to) {
  const StoredMatrix<Layout, R> from(matrix);
  if (matrix.transposed) {
    copy_transposed_block(from, block, to);
  } else {
    copy_block(from, block, to);
  }
}

}  // namespace pf::cpu::PF_TARGET
