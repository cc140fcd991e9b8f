// Running tasks on Paddle's threads, or on our own.
#pragma once

#include <cstdint>

#include "cpu/runtime/export.h"

namespace pf::cpu {

// Takes GOMP_parallel and omp_get_max_threads of the runtime that Paddle's matmul uses. A second pool
// of threads would spin against that one. Ours serve only while the host is busy.
PF_EXPORT void use_openmp(void (*parallel)(void (*)(void*), void*, unsigned, unsigned), int (*max_threads)());

// For a system with no such runtime. Until one of the two is called, every job runs on its caller. A forked
// child must call one again; no job may be running.
PF_EXPORT void use_own_threads(int default_threads);

PF_EXPORT void set_num_threads(int threads);  // 0 for the OpenMP runtime's count, or the default
PF_EXPORT int num_threads();                  // 1 within a task, so that a kernel can call another

// Calls body(context, i) for i in [0, tasks) on `threads` threads, which claim tasks in rising order.
void run_tasks(int64_t tasks, int threads, void (*body)(const void*, int64_t), const void* context);

// As run_tasks, and gives the body `floats` of its thread's scratch. Either every task runs, or none does
// and std::bad_alloc is thrown: it is never interrupted.
void run_tasks_with_scratch(int64_t tasks, int threads, int64_t floats,
                            void (*body)(const void*, int64_t, float*), const void* context);

}  // namespace pf::cpu
