// Linear layers. A task sums one block of the output in float32 scratch, and applies bias, activation,
// gate and residual while the block is still in cache.
//
// On a matrix unit, the input is rounded once, by the norm or the epilogue that produces it where there is
// one.
#include "api/linear.h"

#include <vector>

#include "cpu/gemm/blocking.h"
#include "cpu/gemm/narrow_rows.h"
#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
#include "cpu/runtime/units.h"
#include "cpu/simd/math.h"

namespace pf::cpu::PF_TARGET {
namespace {

struct Task {
  const LinearPart* part;  // if gated, the part after it is its `up`
  int64_t part_column;     // where the part starts in the output
  Block block;             // within the part
};

// A part's block in scratch: a row of bias, then the rows of x weight.
struct PartSums {
  float* data;
  int64_t stride;

  float* bias() const { return data; }
  float* row(int64_t i) const { return data + (i + 1) * stride; }
};

void sum_part(const LinearArgs& a, const NarrowRows* narrow_x, const LinearPart& part, const Block& block,
              PartSums sums) {
  widen_or_fill(part.bias + block.column, block.columns, sums.bias(), 0);
  if (a.k == 0) {
    std::fill_n(sums.row(0), block.rows * sums.stride, 0.f);
  } else if (narrow_x) {
    narrow_x->multiply(part.weight, block, sums.row(0), sums.stride);
  } else if (suits_gemv(a.m, part.weight)) {
    gemv_block(a.x, part.weight, a.k, block, sums.row(0), sums.stride);
  } else {
    gemm_block(a.x, part.weight, a.k, block, sums.row(0), sums.stride);
  }
  scale_columns(part.weight, block, sums.row(0), sums.stride);
}

// Where a block's rows go.
struct Target {
  Array out, residual;
  int64_t stride;
};

// out = activation(sums + bias) * (up + its bias) + residual. `up` lies `up_offset` floats after `sums`.
template <class R, Activation kActivation>
void write_rows(const Target& target, const Block& block, PartSums sums, bool gated, int64_t up_offset) {
  const bool has_residual(target.residual);
  const float* const bias = sums.bias();
  for (int64_t i = 0; i < block.rows; ++i) {
    const R out(target.out + i * target.stride), residual(target.residual + i * target.stride);
    const float* const row = sums.row(i);
    for_each_vector(block.columns, [&](int64_t j, auto lanes) PF_LAMBDA {
      Vec y = activate<kActivation>(load(row + j) + load(bias + j)).value;
      if (gated) y *= load(row + up_offset + j) + load(bias + up_offset + j);
      out.store(j, has_residual ? y + residual.load(j, lanes) : y, lanes);
    });
  }
}

template <class R>
void write_block(Tag<R>, const LinearArgs& a, const Target& target, const Block& block, PartSums sums,
                 int64_t up_offset) {
  with_activation(a.activation,
                  [&](auto f) { write_rows<R, f.value>(target, block, sums, a.gated, up_offset); });
}

// `narrow_x` takes the place of a.x, and `narrow_out` that of a.out. Either may be null.
void run_task(const LinearArgs& a, const NarrowRows* narrow_x, NarrowRows* narrow_out, const Task& task) {
  const Block& block = task.block;
  const int64_t stride = round_up(block.columns, kPanel) + kLineFloats;  // keeps rows in different cache sets
  const int64_t part_floats = (block.rows + 1) * stride;
  const Scratch scratch(a.gated ? 2 * part_floats : part_floats);
  const PartSums sums{scratch, stride};
  sum_part(a, narrow_x, task.part[0], block, sums);
  if (a.gated) sum_part(a, narrow_x, task.part[1], block, {scratch + part_floats, stride});

  const int64_t at = block.row * a.out_stride + task.part_column + block.column;
  const Target target = narrow_out ? Target{floats(sums.row(0)), {}, stride}
                                   : Target{a.out + at, a.residual + at, a.out_stride};
  with_row_type(target.out, {target.residual},
                [&](auto type) { write_block(type, a, target, block, sums, part_floats); });
  for (int64_t i = 0; narrow_out && i < block.rows; ++i)
    narrow_out->store(block.row + i, block.column, sums.row(i), block.columns);
}

// Covers the first `parts` parts, which have `n` columns in all, with blocks.
std::vector<Task> make_tasks(const LinearArgs& a, int parts, int64_t n, BlockShape shape) {
  std::vector<Task> tasks;
  tasks.reserve(ceil_div(a.m, shape.rows) * (n / shape.columns + parts));
  for (int64_t row = 0; row < a.m; row += shape.rows) {
    const int64_t rows = std::min(shape.rows, a.m - row);
    int64_t part_column = 0;
    for (const LinearPart* part = a.parts; part < a.parts + parts; ++part) {
      for (int64_t column = 0; column < part->n; column += shape.columns) {
        const int64_t columns = std::min(shape.columns, part->n - column);
        tasks.push_back({part, part_column, {row, rows, column, columns}});
      }
      part_column += part->n;
    }
  }
  return tasks;
}

int output_parts(const LinearArgs& a) { return a.gated ? 1 : a.part_count; }

int64_t output_width(const LinearArgs& a) {
  int64_t n = 0;
  for (int i = 0; i < output_parts(a); ++i) n += a.parts[i].n;
  return n;
}

void multiply(const LinearArgs& a, const NarrowRows* narrow_x, NarrowRows* narrow_out) {
  const int64_t n = output_width(a);
  if (n == 0) return;
  // The weight is streamed once, and 8 rows of arithmetic on it take about as long again.
  const int threads = threads_for(static_cast<double>(n) * a.k * (1 + a.m / 8.0));
  BlockShape shape = narrow_x ? unit_block_shape(narrow_x->unit(), a.m, n, narrow_x->row_bytes(), threads)
                     : suits_gemv(a.m, a.parts[0].weight) ? gemv_block_shape(a.m, n, threads)
                                                          : gemm_block_shape(a.m, n, threads);
  if (narrow_out) shape.columns = round_up(shape.columns, kGroup);
  // With too few columns for every thread, rows are cut too. A unit starts a block at a multiple of 16.
  const int64_t wanted_row_blocks = ceil_div(threads, ceil_div(n, shape.columns));
  shape.rows = std::min(shape.rows, round_up(ceil_div(a.m, wanted_row_blocks), kPanel));
  const std::vector<Task> tasks = make_tasks(a, output_parts(a), n, shape);
  parallel_for(tasks.size(), threads, [&](int64_t i) { run_task(a, narrow_x, narrow_out, tasks[i]); });
}

// The unit that multiplies, if the call permits one, all its weights are in one unit's format, and that is
// here.
const Unit* unit_of(const LinearArgs& a) {
  const Matrix& first = a.parts[0].weight;
  bool suits = a.may_round_x && a.k > 0 && is_in_words(first.format);
  for (int i = 1; i < a.part_count; ++i) suits &= a.parts[i].weight.format == first.format;
  return suits ? unit_for(first.base.dtype) : nullptr;
}

// out = the norm of `rows` rows of x, from `first` on
void normalise(const LinearArgs& a, int64_t first, int64_t rows, Array out) {
  NormArgs norm = *a.norm;
  norm.x = a.x.base + first * a.k;
  norm.out = out;
  norm.rows = rows;
  norm.width = a.k;
  norm_forward(norm);
}

// Normalises and rounds a few rows at a time, while they are in the first-level cache.
void round_input(const LinearArgs& a, int64_t begin, int64_t end, NarrowRows& narrow_x) {
  const int64_t step = std::max<int64_t>(1, 4096 / a.k);
  const Scratch normed(a.norm ? step * a.k : 0), wide(round_up(a.k, kLanes));
  for (int64_t first = begin; first < end; first += step) {
    const int64_t rows = std::min(step, end - first);
    const Array x = a.norm ? Array{normed, a.x.base.dtype} : a.x.base + first * a.k;
    if (a.norm) normalise(a, first, rows, x);
    for (int64_t i = 0; i < rows; ++i) {
      const Array row = x + i * a.k;
      if (row.dtype != DType::kFloat32) widen(row, a.k, wide);
      narrow_x.store(first + i, 0, row.dtype == DType::kFloat32 ? as_floats(row) : wide, a.k);
    }
  }
}

// The layer's own norm and product. `narrow_out` needs a unit.
void run_layer(const LinearArgs& a, const Unit* unit, NarrowRows* narrow_out) {
  if (unit) {
    NarrowRows narrow_x(*unit, a.parts[0].weight.base.dtype, a.m, a.k);
    parallel_rows(a.m, 2 * a.k, [&](int64_t begin, int64_t end) { round_input(a, begin, end, narrow_x); });
    multiply(a, &narrow_x, narrow_out);
  } else if (a.norm) {
    const Buffer normed(a.m * a.k * size_of(a.x.base.dtype));
    LinearArgs rest = a;
    rest.x.base.data = normed.data();
    normalise(a, 0, a.m, rest.x.base);
    multiply(rest, nullptr, nullptr);
  } else {
    multiply(a, nullptr, nullptr);
  }
}

}  // namespace

void linear_forward(const LinearArgs& a) {
  if (a.m == 0) return;
  const Unit* const unit = unit_of(a);
  if (!a.next) return run_layer(a, unit, nullptr);

  const Unit* const next_unit = unit_of(*a.next);
  if (unit && next_unit && output_parts(a) == 1) {
    NarrowRows hidden(*next_unit, a.next->parts[0].weight.base.dtype, a.m, a.next->k);
    run_layer(a, unit, &hidden);
    return multiply(*a.next, &hidden, nullptr);
  }
  const Buffer hidden(a.m * a.next->k * size_of(a.x.base.dtype));
  LinearArgs first = a, second = *a.next;
  first.out = second.x.base = {hidden.data(), a.x.base.dtype};
  run_layer(first, unit, nullptr);
  run_layer(second, next_unit, nullptr);
}

}  // namespace pf::cpu::PF_TARGET
