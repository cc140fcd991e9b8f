// Threads for systems on which Paddle has no OpenMP runtime to borrow, and for busy hosts.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

namespace pf::cpu {

// A region offers seats, which idle threads take, and withdraws those that are left once its caller has run
// out of work. So it never waits for a thread to wake. A pool is never destroyed: its threads are detached.
class Pool {
 public:
  // Calls work(team) on the caller and on up to threads - 1 others. It may not throw, and any one call of it
  // must be able to do all the work: while another caller has the pool, that is what happens.
  void run(void (*work)(void*), void* team, int threads);

 private:
  void grow_to(int workers);
  [[noreturn]] void serve();
  void wait_for_seats();

  std::atomic<bool> taken_{false};
  int workers_ = 0;
  void (*work_)(void*) = nullptr;
  void* team_ = nullptr;
  alignas(64) std::atomic<int> seats_{0};
  alignas(64) std::atomic<int> finished_{0};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace pf::cpu
