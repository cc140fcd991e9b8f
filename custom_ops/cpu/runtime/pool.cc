#include "cpu/runtime/pool.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <thread>

namespace pf::cpu {
namespace {

// Longer than the gaps between the regions of a decode step, and than the 50 us that waking a thread takes.
constexpr std::chrono::microseconds kTimeAwake{200};

}  // namespace

void Pool::run(void (*work)(void*), void* team, int threads) {
  if (taken_.exchange(true)) return work(team);
  grow_to(threads - 1);
  const int seats = std::min(threads - 1, workers_);
  work_ = work, team_ = team, finished_ = 0;
  seats_ = seats;
  if (const int awake = workers_ - sleepers_; awake < seats) {
    const std::lock_guard lock(mutex_);  // a thread may be between its last look and its sleep
    for (int i = awake; i < seats; ++i) wake_.notify_one();
  }
  work(team);
  const int seated = seats - seats_.exchange(0);
  // On a busy host, a yield gives the core away for a whole time slice.
  const auto patience = std::chrono::steady_clock::now() + kTimeAwake;
  while (finished_ != seated) {
    if (std::chrono::steady_clock::now() > patience) std::this_thread::yield();
  }
  taken_ = false;
}

void Pool::grow_to(int workers) {
  try {
    for (; workers_ < workers; ++workers_) std::thread(&Pool::serve, this).detach();
  } catch (const std::exception&) {  // the system allows no more, so fewer do the work
  }
}

void Pool::serve() {
  for (;;) {
    wait_for_seats();
    if (int left = seats_; left > 0 && seats_.compare_exchange_strong(left, left - 1)) {
      work_(team_);
      ++finished_;
    }
  }
}

void Pool::wait_for_seats() {
  const auto bedtime = std::chrono::steady_clock::now() + kTimeAwake;
  while (std::chrono::steady_clock::now() < bedtime) {
    if (seats_ > 0) return;
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  if (seats_ == 0) wake_.wait(lock);  // if it wakes too late for this region, it stays up for the next
  --sleepers_;
}

}  // namespace pf::cpu
