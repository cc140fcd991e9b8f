// Linear layers. A task sums one block of the output in float32 scratch, and applies bias, activation,
// gate and residual while the block is still in cache.
#include "api/linear.h"

#include <vector>

#include "cpu/gemm/blocking.h"
#include "cpu/ops/kernels.h"
#include "cpu/ops/parallel.h"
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

bool uses_gemv(const LinearArgs& a) { return suits_gemv(a.m, a.parts[0].weight); }

void sum_part(const LinearArgs& a, const LinearPart& part, const Block& block, PartSums sums) {
  widen_or_fill(part.bias + block.column, block.columns, sums.bias(), 0);
  if (a.k == 0) {
    std::fill_n(sums.row(0), block.rows * sums.stride, 0.f);
  } else if (uses_gemv(a)) {
    gemv_block(a.x, part.weight, a.k, block, sums.row(0), sums.stride);
  } else {
    gemm_block(a.x, part.weight, a.k, block, sums.row(0), sums.stride);
  }
}

// out = activation(sums + bias) * (up + its bias) + residual. `up` lies `up_offset` floats after `sums`.
template <class R, Activation kActivation>
void write_rows(const LinearArgs& a, const Task& task, PartSums sums, int64_t up_offset) {
  const Block& block = task.block;
  const bool gated = a.gated, has_residual(a.residual);
  const float* const bias = sums.bias();
  for (int64_t i = 0; i < block.rows; ++i) {
    const int64_t at = (block.row + i) * a.out_stride + task.part_column + block.column;
    const R out(a.out + at), residual(a.residual + at);
    const float* const row = sums.row(i);
    for_each_vector(block.columns, [&](int64_t j, auto lanes) PF_LAMBDA {
      Vec y = activate<kActivation>(load(row + j) + load(bias + j)).value;
      if (gated) y *= load(row + up_offset + j) + load(bias + up_offset + j);
      out.store(j, has_residual ? y + residual.load(j, lanes) : y, lanes);
    });
  }
}

template <class R>
void write_block(Tag<R>, const LinearArgs& a, const Task& task, PartSums sums, int64_t up_offset) {
  with_activation(a.activation, [&](auto f) { write_rows<R, f.value>(a, task, sums, up_offset); });
}

void run_task(const LinearArgs& a, const Task& task) {
  const int64_t stride = round_up(task.block.columns, kPanel);
  const int64_t part_floats = (task.block.rows + 1) * stride;
  const Scratch scratch(a.gated ? 2 * part_floats : part_floats);
  const PartSums sums{scratch, stride};
  sum_part(a, task.part[0], task.block, sums);
  if (a.gated) sum_part(a, task.part[1], task.block, {scratch + part_floats, stride});
  with_row_type(a.out, {a.residual}, [&](auto type) { write_block(type, a, task, sums, part_floats); });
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

}  // namespace

void linear_forward(const LinearArgs& a) {
  const int parts = a.gated ? 1 : a.part_count;
  int64_t n = 0;
  for (int i = 0; i < parts; ++i) n += a.parts[i].n;
  if (a.m == 0 || n == 0) return;

  // The weight is streamed once, and 8 rows of arithmetic on it take about as long again.
  const int threads = threads_for(static_cast<double>(n) * a.k * (1 + a.m / 8.0));
  const BlockShape shape =
      uses_gemv(a) ? gemv_block_shape(a.m, n, threads) : gemm_block_shape(a.m, n, threads);
  const std::vector<Task> tasks = make_tasks(a, parts, n, shape);
  parallel_for(tasks.size(), threads, [&](int64_t i) { run_task(a, tasks[i]); });
}

}  // namespace pf::cpu::PF_TARGET
