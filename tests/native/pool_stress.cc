// Several callers share one pool, with regions of every width, back to back and after it has gone to sleep.
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "cpu/runtime/pool.h"

namespace {

struct Team {
  std::thread::id caller = std::this_thread::get_id();
  std::vector<int> runs = std::vector<int>(16);  // not atomic: the pool must order their use
  std::atomic<size_t> next{0};
};

std::atomic<int> helped{0}, wrong{0};

void work(void* context) {
  Team& team = *static_cast<Team*>(context);
  for (size_t task; (task = team.next++) < team.runs.size();) {
    ++team.runs[task];
    helped += std::this_thread::get_id() != team.caller;
    std::this_thread::yield();
  }
}

}  // namespace

int main() {
  pf::cpu::Pool* const pool = new pf::cpu::Pool;
  const auto call = [pool] {
    for (int region = 0; region < 2000; ++region) {
      Team team;
      pool->run(work, &team, 2 + region % 5);
      for (const int runs : team.runs) wrong += runs != 1;
      if (region % 20 == 0) std::this_thread::sleep_for(std::chrono::microseconds(region / 4));
    }
  };
  std::thread other(call);
  call();
  other.join();
  std::printf("%d wrong, %s\n", wrong.load(), helped ? "helped" : "never helped");
}
