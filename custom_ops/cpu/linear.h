// Linear layers. A task sums one block of the output in float32 scratch, and applies bias, activation,
// gate and residual while the block is still in cache.
#pragma once

#include <vector>

#include "cpu/gemv.h"
#include "cpu/math.h"
#include "cpu/parallel.h"

namespace pf::cpu::PF_ISA {

// kDepthBlock x kColumnBlock floats of the weight (192 KiB) stay in the second-level cache, and a tile's
// rows of x in the first. Up to kRowBlock rows share the cost of copying those floats.
constexpr int64_t kDepthBlock = 256, kColumnBlock = 192, kRowBlock = 512;
constexpr int64_t kColumnStep = 64;  // whole tiles and whole panels on every instruction set

inline void gemm(const LinearArgs& a, const Matrix& weight, const Block& b, float* sums, int64_t stride) {
  constexpr int64_t kLeftStride = kDepthBlock + 16;  // keeps a tile's rows in different cache sets
  const Scratch strips(kDepthBlock * round_up(b.columns, kTileWidth)),
      copied(is_plain_floats(a.x) ? 0 : b.rows * kLeftStride);
  for (int64_t first = 0, step = round_up(ceil_div(a.depth, ceil_div(a.depth, kDepthBlock)), 16);
       first < a.depth; first += step) {
    const int64_t depth = std::min(step, a.depth - first);
    as_strips(weight, {first, depth, b.column, b.columns}, strips);
    const Left x = as_left(a.x, {b.row, b.rows, first, depth}, copied, kLeftStride);
    for (int64_t row = 0, height; row < b.rows; row += height) {
      height = tile_height(b.rows - row);
      const Left rows{x.data + row * x.row_stride, x.row_stride, 1};
      for (int64_t j = 0, next = row + height; j < b.columns; j += kTileWidth, ++next) {
        if (next < std::min(b.rows, row + height + kTileRows)) {  // one row of the next tile with each strip
          for (int64_t k = 0; k < depth; k += 16) __builtin_prefetch(x.data + next * x.row_stride + k, 0, 2);
        }
        multiply(rows, {strips + j * depth, kTileWidth}, {sums + row * stride + j, stride, first > 0}, height,
                 std::min<int64_t>(kTileWidth, b.columns - j), depth);
      }
    }
  }
}

inline bool suits_gemv(const LinearArgs& a) {
  return a.rows <= kMaxGemvRows && !a.parts[0].weight.transposed;
}

inline void sum_block(const LinearArgs& a, const Matrix& weight, const Block& b, float* sums,
                      int64_t stride) {
  if (a.depth == 0) return std::fill(sums, sums + b.rows * stride, 0.f);
  if (!suits_gemv(a)) return gemm(a, weight, b, sums, stride);
  const int64_t padded = round_up(a.depth, kLanes);
  const Scratch copied(is_plain_floats(a.x) ? 0 : b.rows * padded);
  gemv(as_left(a.x, {0, b.rows, 0, a.depth}, copied, padded), b.rows, a.depth, weight, b.column, b.columns,
       sums, stride);
}

// `part` starts at `out_column` of the output. If gated, the part after it is its `up`.
inline void compute_block(const LinearArgs& a, const LinearPart* part, int64_t out_column, const Block& b) {
  const int64_t stride = round_up(b.columns, kPanel), size = (b.rows + 1) * stride;
  const Scratch blocks(a.gated ? 2 * size : size);  // each is a bias row, then the sums
  for (int i = 0; i <= a.gated; ++i) {
    widen_or_fill(part[i].bias + b.column, b.columns, blocks + i * size, 0);
    sum_block(a, part[i].weight, b, blocks + i * size + stride, stride);
  }
  with_row_type(a.out, {a.residual}, [&](auto tag) {
    with_activation(a.activation, [&](auto activation) {
      using R = typename decltype(tag)::Type;
      const bool gated = a.gated, has_residual(a.residual);
      const float* const bias = blocks;
      for (int64_t row = 0; row < b.rows; ++row) {
        const int64_t at = (b.row + row) * a.out_stride + out_column + b.column;
        const R out(a.out + at), residual(a.residual + at);
        const float* const sums = bias + (row + 1) * stride;
        for_each_vector(b.columns, [&](int64_t j, auto lanes) PF_LAMBDA {
          Vec y = activate<decltype(activation)::value>(load(sums + j) + load(bias + j)).value;
          if (gated) y *= load(sums + size + j) + load(bias + size + j);
          out.store(j, has_residual ? y + residual.load(j, lanes) : y, lanes);
        });
      }
    });
  });
}

inline void run(const LinearArgs& a) {
  const int parts = a.gated ? 1 : a.part_count;
  int64_t width = 0;
  for (int i = 0; i < parts; ++i) width += a.parts[i].width;
  if (a.rows == 0 || width == 0) return;
  const int threads = threads_for(static_cast<double>(width) * a.depth * (1 + a.rows / 8.0));

  int64_t rows = a.rows, columns;
  if (suits_gemv(a)) {
    // An even split into long runs, which stream best.
    const int64_t runs = round_up(ceil_div(width, 4096), threads);
    columns = round_up(ceil_div(width, runs), kPanel);
  } else {
    // The largest blocks that still leave each thread several.
    const int64_t wanted = threads == 1 ? 1 : 6 * threads;
    columns = kColumnBlock;
    const int64_t cuts = std::max(ceil_div(a.rows, kRowBlock),
                                  std::min(a.rows / 192, ceil_div(wanted, ceil_div(width, columns))));
    rows = round_up(ceil_div(a.rows, cuts), 16);
    while (columns > kColumnStep && cuts * ceil_div(width, columns) < wanted) columns -= kColumnStep;
  }

  struct Task {
    const LinearPart* part;
    int64_t out_column;
    Block block;
  };
  std::vector<Task> tasks;
  tasks.reserve(ceil_div(a.rows, rows) * (width / columns + parts));
  for (int64_t row = 0; row < a.rows; row += rows) {
    for (int64_t i = 0, out_column = 0; i < parts; out_column += a.parts[i++].width) {
      for (int64_t column = 0; column < a.parts[i].width; column += columns) {
        tasks.push_back(
            {a.parts + i,
             out_column,
             {row, std::min(rows, a.rows - row), column, std::min(columns, a.parts[i].width - column)}});
      }
    }
  }
  parallel_for(tasks.size(), threads,
               [&](int64_t i) { compute_block(a, tasks[i].part, tasks[i].out_column, tasks[i].block); });
}

// out[rows, width] = x y + residual
inline void matmul(const Matrix& x, const Matrix& y, int64_t rows, int64_t depth, int64_t width, Array out,
                   int64_t out_stride, Array residual = {}) {
  const LinearPart part{y, {}, width};
  run(LinearArgs{x, rows, depth, &part, 1, out, out_stride, residual});
}

}  // namespace pf::cpu::PF_ISA
