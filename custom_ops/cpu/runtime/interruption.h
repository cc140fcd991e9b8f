// Stopping a long job early, as Ctrl-C does.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "cpu/runtime/export.h"

namespace pf::cpu {

struct Interrupted {};

// While it lives, a job started on this thread calls wanted(context) there about ten times a second, and
// throws Interrupted once that is true. Its outputs are then incomplete. `wanted` may be null.
class PF_EXPORT Interruption {
 public:
  Interruption(bool (*wanted)(void*), void* context);
  ~Interruption();
  Interruption(const Interruption&) = delete;
  Interruption& operator=(const Interruption&) = delete;

  bool happened() const { return happened_.load(std::memory_order_relaxed); }

  // The one that this thread's job obeys, which a team's threads adopt. It may be null.
  static const Interruption* current();
  static const Interruption* exchange_current(const Interruption* next);

 private:
  friend void stop_if_interrupted();
  using Clock = std::chrono::steady_clock;

  bool (*const wanted_)(void*);
  void* const context_;
  const Interruption* const outer_;
  const std::thread::id owner_ = std::this_thread::get_id();
  mutable Clock::time_point next_poll_{};  // set at the first check, so that a short job reads no clock
  mutable std::atomic<bool> happened_{false};
};

// `run_tasks` calls this between tasks. A task that can last a tenth of a second calls it too.
void stop_if_interrupted();

}  // namespace pf::cpu
