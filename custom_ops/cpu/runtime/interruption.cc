#include "cpu/runtime/interruption.h"

#include <utility>

namespace pf::cpu {
namespace {

constexpr std::chrono::milliseconds kPollInterval{100};

thread_local const Interruption* current_interruption = nullptr;

}  // namespace

Interruption::Interruption(bool (*wanted)(void*), void* context)
    : wanted_(wanted), context_(context), outer_(exchange_current(wanted ? this : nullptr)) {}

Interruption::~Interruption() { exchange_current(outer_); }

const Interruption* Interruption::current() { return current_interruption; }

const Interruption* Interruption::exchange_current(const Interruption* next) {
  return std::exchange(current_interruption, next);
}

void stop_if_interrupted() {
  const Interruption* const it = current_interruption;
  if (!it) return;
  if (!it->happened() && std::this_thread::get_id() == it->owner_) {
    const auto now = Interruption::Clock::now();
    if (now < it->next_poll_) return;
    const bool first = it->next_poll_ == Interruption::Clock::time_point{};
    it->next_poll_ = now + kPollInterval;
    if (!first && it->wanted_(it->context_)) it->happened_ = true;
  }
  if (it->happened()) throw Interrupted{};
}

}  // namespace pf::cpu
