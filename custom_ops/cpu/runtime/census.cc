#include "cpu/runtime/census.h"

#include <utility>

namespace pf::cpu {
namespace {

thread_local int imagined_threads = 0, depth = 0;
thread_local std::map<int64_t, double> seconds_by_tasks;

}  // namespace

void start_census(int threads) { imagined_threads = threads; }

std::map<int64_t, double> end_census() {
  imagined_threads = 0;
  return std::exchange(seconds_by_tasks, {});
}

int census_threads() { return imagined_threads; }

CountedRegion::CountedRegion(int64_t tasks) : seconds_(depth == 0 ? &seconds_by_tasks[tasks] : nullptr) {
  ++depth;
}

CountedRegion::~CountedRegion() {
  --depth;
  if (seconds_) *seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

}  // namespace pf::cpu
