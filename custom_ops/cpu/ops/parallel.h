// Sharing work among threads. How a sum is ordered never depends on which thread ran what.
#pragma once

#include "cpu/runtime/interruption.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/threads.h"
#include "cpu/simd/rows.h"

namespace pf::cpu::PF_TARGET {

// Work is counted in elements streamed. Below this much, about 10 microseconds, waking threads is a loss.
constexpr int64_t kMinParallelWork = 1 << 16;

// An exponential costs about as much as streaming three elements.
constexpr int64_t kExpWork = 3;

inline int threads_for(double work) { return work < kMinParallelWork ? 1 : num_threads(); }

// Turns a lambda into the plain function that the runtime takes.
template <class Body, class... Arguments>
void call_body(const void* body, Arguments... arguments) {
  (*static_cast<const Body*>(body))(arguments...);
}

// Calls body(i) for i in [0, tasks).
template <class Body>
void parallel_for(int64_t tasks, int threads, const Body& body) {
  run_tasks(tasks, threads, call_body<Body, int64_t>, &body);
}

// Rows cut into runs of `step`.
struct RowRuns {
  int64_t rows, step;

  int64_t count() const { return ceil_div(rows, step); }
  int64_t begin(int64_t run) const { return run * step; }
  int64_t end(int64_t run) const { return std::min(rows, (run + 1) * step); }
};

// Several runs a thread, so that a delayed thread costs little.
inline RowRuns runs_for_threads(int64_t rows, int threads) {
  return {rows, ceil_div(rows, threads == 1 ? 1 : 4 * threads)};
}

// Calls body(begin, end) on runs of rows.
template <class Body>
void parallel_rows(int64_t rows, int64_t row_work, const Body& body) {
  if (rows == 0 || row_work == 0) return;
  const int threads = threads_for(static_cast<double>(rows) * row_work);
  const RowRuns runs = runs_for_threads(rows, threads);
  parallel_for(runs.count(), threads, [&](int64_t i) { body(runs.begin(i), runs.end(i)); });
}

// As parallel_rows, for kernels that overwrite their input. body(begin, end, scratch) gets `scratch_floats`
// and must allocate nothing itself: std::bad_alloc then means that no row was touched.
template <class Body>
void parallel_rows_in_place(int64_t rows, int64_t row_work, int64_t scratch_floats, const Body& body) {
  if (rows == 0 || row_work == 0) return;
  const int threads = threads_for(static_cast<double>(rows) * row_work);
  const RowRuns runs = runs_for_threads(rows, threads);
  const auto task = [&](int64_t i, float* scratch) { body(runs.begin(i), runs.end(i), scratch); };
  run_tasks_with_scratch(runs.count(), threads, scratch_floats, call_body<decltype(task), int64_t, float*>,
                         &task);
}

// As parallel_rows, for kernels that also sum over rows: body(begin, end, sums) adds into zeroed floats,
// one padded row for each of `totals`. The runs depend on the shape alone and are added in order.
template <class Body>
void parallel_rows_summed(int64_t rows, int64_t width, std::initializer_list<Array> totals,
                          const Body& body) {
  if (width == 0) return;
  const RowRuns runs{rows, std::max<int64_t>(32, ceil_div(rows, 128))};
  const int64_t count = std::max<int64_t>(1, runs.count());  // with no rows, the totals are still zeroed
  const int64_t padded = round_up(width, kLanes);
  const int64_t run_floats = padded * totals.size();
  const Scratch sums(count * run_floats);
  parallel_for(count, threads_for(static_cast<double>(rows) * width), [&](int64_t i) {
    std::fill_n(sums + i * run_floats, run_floats, 0.f);
    body(runs.begin(i), runs.end(i), sums + i * run_floats);
  });

  float* sum = sums;
  for (const Array& total : totals) {
    if (total) {
      for (int64_t run = 1; run < count; ++run) accumulate(sum + run * run_floats, padded, sum);
      narrow(sum, width, total);
    }
    sum += padded;
  }
}

}  // namespace pf::cpu::PF_TARGET
