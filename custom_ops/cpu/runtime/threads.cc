#include "cpu/runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <new>
#include <optional>
#include <thread>
#include <utility>

#include "cpu/runtime/census.h"
#include "cpu/runtime/interruption.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/pool.h"

namespace pf::cpu {
namespace {

std::atomic<int> chosen_threads{0};
thread_local bool shares_work = false;  // this thread is one of several in a region
void (*omp_parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
int (*omp_max_threads)() = nullptr;
Pool* pool = nullptr;  // it serves if there is no OpenMP
int pool_threads = 1;

// What the threads of a parallel region share.
class Team {
 public:
  explicit Team(int64_t tasks) : tasks_(tasks) {}

  // Calls work() on every thread, the caller included, and rethrows the first exception.
  void run(int threads) {
    is_shared_ = threads > 1 && tasks_ > 1;
    if (census_threads() > 0) {
      const CountedRegion region(threads > 1 ? tasks_ : 1);
      enter(this);
    } else if (is_shared_ && pool) {
      pool->run(enter, this, static_cast<int>(std::min<int64_t>(threads, tasks_)));
    } else if (is_shared_) {
      // The team always has its full size: resizing it would stop and start threads.
      omp_parallel(enter, this, num_threads(), 0);
    } else {
      enter(this);
    }
    if (error_) std::rethrow_exception(error_);
  }

 protected:
  ~Team() = default;
  virtual void work() = 0;

  // The next task; tasks_ or more when none is left.
  int64_t claim() { return next_.fetch_add(1, std::memory_order_relaxed); }

  const int64_t tasks_;

 private:
  static void enter(void* self) {
    Team& team = *static_cast<Team*>(self);
    const Interruption* const outer = Interruption::exchange_current(team.interruption_);
    const bool shared_outside = std::exchange(shares_work, shares_work || team.is_shared_);
    try {
      team.work();
    } catch (...) {  // an exception may not leave a parallel region
      if (!team.failed_.exchange(true)) team.error_ = std::current_exception();
    }
    shares_work = shared_outside;
    Interruption::exchange_current(outer);
  }

  const Interruption* const interruption_ = Interruption::current();
  bool is_shared_ = false;
  std::atomic<int64_t> next_{0};
  std::atomic<bool> failed_{false};
  std::exception_ptr error_;
};

class PlainTeam final : public Team {
 public:
  PlainTeam(int64_t tasks, void (*body)(const void*, int64_t), const void* context)
      : Team(tasks), body_(body), context_(context) {}

 private:
  void work() override {
    for (int64_t i = claim(); i < tasks_; i = claim()) {
      if (i > 0) stop_if_interrupted();
      body_(context_, i);
    }
  }

  void (*const body_)(const void*, int64_t);
  const void* const context_;
};

// The caller has its scratch before any task starts, so it can always finish the job. Another thread takes
// scratch before it claims a task, and leaves the work to the rest if it gets none.
class ScratchTeam final : public Team {
 public:
  ScratchTeam(int64_t tasks, int64_t floats, void (*body)(const void*, int64_t, float*), const void* context)
      : Team(tasks), floats_(floats), body_(body), context_(context), callers_scratch_(floats) {}

 private:
  void work() override {
    if (std::this_thread::get_id() == caller_) return work_with(callers_scratch_);
    if (workers_.fetch_add(1, std::memory_order_relaxed) >= tasks_) return;  // its scratch would go unused
    std::optional<Scratch> scratch;
    try {
      scratch.emplace(floats_);
    } catch (const std::bad_alloc&) {
      return;
    }
    work_with(*scratch);
  }

  void work_with(float* scratch) {
    for (int64_t i = claim(); i < tasks_; i = claim()) body_(context_, i, scratch);
  }

  const int64_t floats_;
  void (*const body_)(const void*, int64_t, float*);
  const void* const context_;
  const Scratch callers_scratch_;
  const std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<int64_t> workers_{1};
};

}  // namespace

void use_openmp(void (*parallel)(void (*)(void*), void*, unsigned, unsigned), int (*max_threads)()) {
  omp_parallel = parallel;
  omp_max_threads = max_threads;
  pool = nullptr;
}

void use_own_threads(int default_threads) {
  use_openmp(nullptr, nullptr);
  pool = new Pool;
  pool_threads = default_threads;
}

void set_num_threads(int threads) { chosen_threads = threads; }

int num_threads() {
  if (shares_work) return 1;
  if (const int imagined = census_threads()) return imagined;
  if (!omp_parallel && !pool) return 1;
  if (const int chosen = chosen_threads) return chosen;
  return pool ? pool_threads : omp_max_threads();
}

void run_tasks(int64_t tasks, int threads, void (*body)(const void*, int64_t), const void* context) {
  PlainTeam(tasks, body, context).run(threads);
}

void run_tasks_with_scratch(int64_t tasks, int threads, int64_t floats,
                            void (*body)(const void*, int64_t, float*), const void* context) {
  ScratchTeam(tasks, floats, body, context).run(threads);
}

}  // namespace pf::cpu
