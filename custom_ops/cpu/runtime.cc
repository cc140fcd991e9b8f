#include "cpu/runtime.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <vector>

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

struct Block {
  std::unique_ptr<float, void (*)(void*)> data{nullptr, std::free};
  int64_t floats = 0;
};
struct ScratchStack {
  std::vector<Block> blocks;
  size_t in_use = 0;
};
thread_local ScratchStack scratch_stack;
constexpr int64_t kMaxKeptFloats = 2 << 20;  // larger blocks go back to the system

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

Scratch::Scratch(int64_t floats) {
  ScratchStack& stack = scratch_stack;
  if (stack.in_use == stack.blocks.size()) stack.blocks.emplace_back();
  Block& block = stack.blocks[stack.in_use];
  if (block.floats < floats) {
    block = {};
    const int64_t bytes = (floats + 15) / 16 * 64;
    block.data.reset(static_cast<float*>(std::aligned_alloc(64, bytes)));
    if (!block.data) throw std::bad_alloc();
    prefer_huge_pages(block.data.get(), bytes);
    block.floats = floats;
  }
  data_ = block.data.get();
  ++stack.in_use;
}

Scratch::~Scratch() {
  Block& block = scratch_stack.blocks[--scratch_stack.in_use];
#ifndef __SANITIZE_ADDRESS__  // a kept block would hide an overrun
  if (block.floats <= kMaxKeptFloats) return;
#endif
  block = {};
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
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
