// Counts how finely the kernels would cut their work for a machine with more cores than this one.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>

#include "cpu/runtime/export.h"

namespace pf::cpu {

// Until the census ends, this thread's calls are cut for `threads` threads, and it runs every task itself.
PF_EXPORT void start_census(int threads);

// The seconds spent in parallel regions, by their number of tasks.
PF_EXPORT std::map<int64_t, double> end_census();

int census_threads();  // 0 outside a census

// A region inside another's task is part of that task.
class CountedRegion {
 public:
  explicit CountedRegion(int64_t tasks);
  ~CountedRegion();

 private:
  double* const seconds_;  // null if it is nested
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace pf::cpu
