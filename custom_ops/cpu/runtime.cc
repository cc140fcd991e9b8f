#include "cpu/runtime.h"

#include <algorithm>
#include <atomic>
#include <exception>

namespace pf::cpu {

namespace baseline {
void run(Job job);
}
namespace avx2 {
void run(Job job);
}
namespace avx512 {
void run(Job job);
}

namespace {

std::atomic<int> chosen_isa{pf_best_isa()};
std::atomic<int> chosen_threads{0};
void (*omp_parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
int (*omp_max_threads)() = nullptr;

struct Team {
  int64_t tasks;
  void (*body)(const void*, int64_t);
  const void* context;
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  static void work(void* self) {
    Team& team = *static_cast<Team*>(self);
    try {
      for (int64_t i; (i = team.next.fetch_add(1, std::memory_order_relaxed)) < team.tasks;)
        team.body(team.context, i);
    } catch (...) {  // an exception may not leave a parallel region
      if (!team.failed.exchange(true)) team.error = std::current_exception();
    }
  }
};

}  // namespace

void run(Job job) {
#ifdef PF_HAS_AVX512
  if (chosen_isa == 2) return avx512::run(job);
#endif
#ifdef PF_HAS_AVX2
  if (chosen_isa == 1) return avx2::run(job);
#endif
  baseline::run(job);
}

void run_tasks(int64_t tasks, int threads, void (*body)(const void*, int64_t), const void* context) {
  Team team{tasks, body, context};
  // The team always has its full size: resizing it would stop and start threads.
  threads > 1 && tasks > 1 ? omp_parallel(Team::work, &team, pf_threads(), 0) : Team::work(&team);
  if (team.error) std::rethrow_exception(team.error);
}

}  // namespace pf::cpu

// __builtin_cpu_supports also checks that the operating system saves the wide registers.
int pf_best_isa() {
#ifdef PF_HAS_AVX2
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
#ifdef PF_HAS_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return 2;
  }
#endif
  return 1;
#else
  return 0;
#endif
}

int pf_isa() { return pf::cpu::chosen_isa; }

void pf_cap_isa(int isa) { pf::cpu::chosen_isa = std::clamp(isa, 0, pf_best_isa()); }

void pf_use_openmp(void (*parallel)(void (*)(void*), void*, unsigned, unsigned), int (*max_threads)()) {
  pf::cpu::omp_parallel = parallel;
  pf::cpu::omp_max_threads = max_threads;
}

void pf_set_threads(int threads) { pf::cpu::chosen_threads = threads; }

int pf_threads() {
  if (!pf::cpu::omp_parallel) return 1;
  const int chosen = pf::cpu::chosen_threads;
  return chosen > 0 ? chosen : pf::cpu::omp_max_threads();
}
