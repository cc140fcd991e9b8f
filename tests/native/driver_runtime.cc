// The runtime: instruction sets, and what the in-place kernels do without memory.
#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <thread>

#include "api/penalty.h"
#include "api/softmax.h"
#include "cpu/runtime/features.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/threads.h"
#include "driver.h"

namespace {

std::atomic<int> allocations_left{1 << 30};

// Stands in for GOMP_parallel. The caller goes last, so that the other threads get work.
void parallel_on_new_threads(void (*work)(void*), void* team, unsigned threads, unsigned) {
  std::vector<std::thread> others;
  for (unsigned i = 1; i < threads; ++i) others.emplace_back(work, team);
  for (std::thread& other : others) other.join();
  work(team);
}

int one_thread() { return 1; }

void check_caps() {
  const std::vector<std::string> supported = cpu::supported_isas();
  for (const std::string& name : supported) {
    cpu::cap_isa(name);
    judge("a cap at " + name, cpu::isa() == name);
  }
  for (const char* name : {"avx512", ""}) {
    cpu::cap_isa("baseline");
    cpu::cap_isa(name);
    judge("a cap that holds nothing back", cpu::isa() == supported.back());
  }
}

// With no scratch to be had, `job` must throw and leave x alone. With one block, it must finish.
void check_all_or_nothing(const std::string& name, Job job, Values& x) {
  const std::vector<char> before = x.bytes;
  cpu::run(job);
  const std::vector<char> after = x.bytes;
  for (const int allowed : {0, 1, 2}) {
    std::copy(before.begin(), before.end(), x.bytes.begin());
    cpu::release_free_memory();
    allocations_left = allowed;
    bool threw = false;
    try {
      cpu::run(job);
    } catch (const std::bad_alloc&) {
      threw = true;
    }
    allocations_left = 1 << 30;
    judge(name + ": short of memory", threw == (allowed == 0) && x.bytes == (threw ? before : after));
  }
}

void check_in_place_kernels() {
  constexpr int64_t kRows = 8, kWidth = 5000, kHistory = 1000;
  run_on_new_threads(3);
  Values x(DType::kFloat32, kRows * kWidth), mask(DType::kFloat32, kWidth);
  const SoftmaxArgs softmax{x, mask, x, 2, {kRows, kWidth}, {0, 1}, 1};
  check_all_or_nothing("softmax", &softmax, x);

  std::vector<int64_t> ids(kRows * kHistory);
  for (int64_t& id : ids) id = generator() % kWidth;
  const PenaltyArgs penalty{x, {ids.data(), DType::kInt64}, kRows, kWidth, kHistory, 1.5};
  check_all_or_nothing("penalty", &penalty, x);
}

}  // namespace

// The library takes its scratch from here.
extern "C" int posix_memalign(void** data, size_t alignment, size_t bytes) noexcept {
  static const auto next =
      reinterpret_cast<int (*)(void**, size_t, size_t)>(dlsym(RTLD_NEXT, "posix_memalign"));
  return allocations_left-- > 0 ? next(data, alignment, bytes) : ENOMEM;
}

void run_on_new_threads(int threads) {
  cpu::use_openmp(parallel_on_new_threads, one_thread);
  cpu::set_num_threads(threads);
}

void check_runtime() {
  check_caps();
  check_in_place_kernels();
}
