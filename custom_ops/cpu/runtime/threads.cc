#include "cpu/runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <new>
#include <optional>
#include <thread>
#include <utility>

#include "cpu/runtime/interruption.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/pool.h"
#include "cpu/runtime/stalls.h"

namespace pf::cpu {
namespace {

std::atomic<int> chosen_threads{0};
thread_local bool shares_work = false;  // this thread is one of several in a region
void (*omp_parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
int (*omp_max_threads)() = nullptr;
Pool* pool = nullptr;
int pool_threads = 1;

using Clock = StallBalance::Clock;
thread_local StallBalance stalls;
// Two time slices: a region that lasts this long outweighs a stall.
constexpr std::chrono::milliseconds kLongRegion{8};

// What the threads of a parallel region share.
class Team {
 public:
  explicit Team(int64_t tasks) : tasks_(tasks) {}

  // Calls work() on every thread, the caller included, and rethrows the first exception.
  void run(int threads) {
    is_shared_ = threads > 1 && tasks_ > 1;
    if (is_shared_) {
      share(static_cast<int>(std::min<int64_t>(threads, tasks_)));
    } else {
      enter(this);
    }
    if (error_) std::rethrow_exception(error_);
  }

 protected:
  ~Team() = default;
  virtual void work() = 0;

  // The next task; tasks_ or more when none is left.
  int64_t claim() {
    if (alone_until_ && Clock::now() > *alone_until_) return tasks_;
    return next_.fetch_add(1, std::memory_order_relaxed);
  }

  bool is_caller() const { return std::this_thread::get_id() == caller_; }

  const int64_t tasks_;

 private:
  void share(int threads) {
    Clock::time_point start = Clock::now();
    if (stalls.is_overdrawn(start)) {  // the others are called in only if the region proves long
      alone_until_ = start + kLongRegion;
      enter(this);
      alone_until_.reset();
      if (failed_ || next_ >= tasks_) return;
      start = Clock::now();
    }
    // OpenMP waits for every thread to arrive, and then keeps them spinning on cores that others need.
    if (!omp_parallel || stalls.host_is_busy(start)) {
      pool->run(enter_together, this, threads);
    } else {  // the team always has its full size: resizing it would stop and start threads
      omp_parallel(enter_together, this, num_threads(), 0);
    }
    stalls.record(threads, start, caller_done_, Clock::now());
  }

  static void enter_together(void* self) {
    enter(self);
    if (Team& team = *static_cast<Team*>(self); team.is_caller()) team.caller_done_ = Clock::now();
  }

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
  const std::thread::id caller_ = std::this_thread::get_id();
  bool is_shared_ = false;
  std::optional<Clock::time_point> alone_until_;
  Clock::time_point caller_done_;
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
    if (is_caller()) return work_with(callers_scratch_);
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
  std::atomic<int64_t> workers_{1};
};

}  // namespace

void use_openmp(void (*parallel)(void (*)(void*), void*, unsigned, unsigned), int (*max_threads)()) {
  omp_parallel = parallel;
  omp_max_threads = max_threads;
  pool = new Pool;
}

void use_own_threads(int default_threads) {
  use_openmp(nullptr, nullptr);
  pool_threads = default_threads;
}

void set_num_threads(int threads) { chosen_threads = threads; }

int num_threads() {
  if (shares_work) return 1;
  if (!pool) return 1;
  if (const int chosen = chosen_threads) return chosen;
  return omp_parallel ? omp_max_threads() : pool_threads;
}

void run_tasks(int64_t tasks, int threads, void (*body)(const void*, int64_t), const void* context) {
  PlainTeam(tasks, body, context).run(threads);
}

void run_tasks_with_scratch(int64_t tasks, int threads, int64_t floats,
                            void (*body)(const void*, int64_t, float*), const void* context) {
  ScratchTeam(tasks, floats, body, context).run(threads);
}

}  // namespace pf::cpu
