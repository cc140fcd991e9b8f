// Sharing work among threads. How a sum is ordered never depends on which thread ran what.
#pragma once

#include "cpu/rows.h"
#include "cpu/runtime.h"

namespace pf::cpu::PF_ISA {

// Work is counted in elements streamed. Below this much, about 10 microseconds, waking threads is a loss.
constexpr int64_t kMinParallelWork = 1 << 16;

inline int threads_for(double work) { return work < kMinParallelWork ? 1 : pf_threads(); }

template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
  run_tasks(
      tasks, threads, [](const void* context, int64_t i) { (*static_cast<const Body*>(context))(i); }, &body);
}

// Calls body(begin, end) on runs of rows; several a thread, so that a delayed thread costs little.
template <class Body>
void parallel_rows(int64_t rows, int64_t width, const Body& body) {
  if (rows == 0 || width == 0) return;
  const int threads = threads_for(static_cast<double>(rows) * width);
  const int64_t step = ceil_div(rows, threads == 1 ? 1 : 4 * threads);
  parallel_for(ceil_div(rows, step), threads,
               [&](int64_t i) { body(i * step, std::min(rows, (i + 1) * step)); });
}

// As parallel_rows, for kernels that also sum over rows: body(begin, end, sums) adds into zeroed floats,
// one padded row for each of `totals`. The runs depend on the shape alone and are added in order.
template <class Body>
void parallel_rows_summed(int64_t rows, int64_t width, std::initializer_list<Array> totals,
                          const Body& body) {
  if (width == 0) return;
  const int64_t step = std::max<int64_t>(32, ceil_div(rows, 128)),
                runs = std::max<int64_t>(1, ceil_div(rows, step));
  const int64_t padded = round_up(width, kLanes), size = padded * totals.size();
  const Scratch sums(runs * size);
  parallel_for(runs, threads_for(static_cast<double>(rows) * width), [&](int64_t i) {
    std::fill_n(sums + i * size, size, 0.f);
    body(i * step, std::min(rows, (i + 1) * step), sums + i * size);
  });
  float* sum = sums;
  for (const Array& total : totals) {
    if (total) {
      for (int64_t run = 1; run < runs; ++run) {
        for (int64_t i = 0; i < padded; i += kLanes)
          store(sum + i, load(sum + i) + load(sum + run * size + i));
      }
      narrow(sum, width, total);
    }
    sum += padded;
  }
}

}  // namespace pf::cpu::PF_ISA
