// On a busy host a thread may lose its core, and a region then waits a whole time slice for it: many times
// what a short region takes. This weighs those waits against what the threads have gained.
#pragma once

#include <algorithm>
#include <chrono>

namespace pf::cpu {

class StallBalance {
 public:
  using Clock = std::chrono::steady_clock;

  // Whether threads have lately cost more than they gained, so that short regions had better do without.
  bool is_overdrawn(Clock::time_point now) const { return now < overdrawn_until_; }

  // Whether that happened within the last few seconds.
  bool host_is_busy(Clock::time_point now) const { return now < busy_until_; }

  // The caller worked from `start` until `done`, and then waited for the others until `end`.
  void record(int threads, Clock::time_point start, Clock::time_point done, Clock::time_point end) {
    // On a busy host the caller's own time includes stalls, and overstates the gain.
    const Clock::duration most = host_is_busy(end) ? kMaxCredit / 10 : kMaxCredit;
    credit_ = std::min(credit_ + (threads - 1) * (done - start) - (end - done), most);
    if (credit_ >= Clock::duration::zero()) return;
    overdrawn_until_ = end + std::min(-kRestPerLoss * credit_, kMaxRest);
    busy_until_ = end + std::chrono::seconds(5);
    credit_ = {};
  }

 private:
  // The credit absorbs a few stray stalls. After a loss, a rest of 30 times its length keeps the cost of
  // trying again near 3%.
  static constexpr Clock::duration kMaxCredit = std::chrono::milliseconds(10);
  static constexpr Clock::duration kMaxRest = std::chrono::milliseconds(250);
  static constexpr int kRestPerLoss = 30;

  Clock::duration credit_ = kMaxCredit;
  Clock::time_point overdrawn_until_, busy_until_;
};

}  // namespace pf::cpu
