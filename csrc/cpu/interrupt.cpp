#include "cpu/interrupt.h"

#include <chrono>

namespace tx::cpu {
namespace {

constexpr int64_t kIntervalMs = 100;

int64_t now_ms() {
  using namespace std::chrono;
  return duration_cast<milliseconds>(steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Interrupt::Interrupt(bool (*requested)()) : requested_(requested), last_asked_ms_(now_ms()) {}

bool Interrupt::poll(int worker) {
  if (worker == 0 && requested_ && !stopped() && now_ms() - last_asked_ms_ >= kIntervalMs) {
    __atomic_store_n(&stopped_, requested_(), __ATOMIC_RELAXED);
    last_asked_ms_ = now_ms();
  }
  return stopped();
}

bool Interrupt::stopped() const { return __atomic_load_n(&stopped_, __ATOMIC_RELAXED); }

}  // namespace tx::cpu
