// The CPU library's interface: run a job on the chosen instruction set, on Paddle's own threads.
#pragma once

#include <variant>

#include "args.h"
#include "cpu/memory.h"

namespace pf::cpu {

using Job =
    std::variant<const NormArgs*, const NormGradArgs*, const ActivationArgs*, const ActivationGradArgs*,
                 const RopeArgs*, const AttentionArgs*, const AttentionGradArgs*, const SoftmaxArgs*,
                 const PenaltyArgs*, const LinearArgs*, const CrossEntropyArgs*, const CrossEntropyGradArgs*>;

// Throws std::bad_alloc if scratch memory runs out.
PF_EXPORT void run(Job job);

// Calls body(context, i) for i in [0, tasks) on `threads` threads, which claim tasks in rising order.
void run_tasks(int64_t tasks, int threads, void (*body)(const void*, int64_t), const void* context);

}  // namespace pf::cpu

extern "C" {
// Instruction sets are numbered 0 baseline, 1 AVX2, 2 AVX-512.
PF_EXPORT int pf_best_isa();
PF_EXPORT int pf_isa();
PF_EXPORT void pf_cap_isa(int isa);

// Takes GOMP_parallel and omp_get_max_threads of the runtime that Paddle's matmul uses. A second pool
// of threads would spin against that one. Until this is called, every job runs on its caller.
PF_EXPORT void pf_use_openmp(void (*parallel)(void (*)(void*), void*, unsigned, unsigned),
                             int (*max_threads)());
PF_EXPORT void pf_set_threads(int threads);  // 0 follows the OpenMP runtime
PF_EXPORT int pf_threads();
}
