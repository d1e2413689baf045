// Lets Ctrl-C stop a long kernel.
#pragma once

#include <stdint.h>

namespace tx::cpu {

class Interrupt {
 public:
  // `requested` says whether to stop. It is asked at most ten times a second, and only by worker 0, which runs on the
  // caller's thread.
  explicit Interrupt(bool (*requested)() = nullptr);

  // Whether `worker` should return at once, leaving its results unfinished. It costs one reading of the clock.
  bool poll(int worker);
  bool stopped() const;

 private:
  bool (*const requested_)();
  int64_t last_asked_ms_;
  alignas(64) bool stopped_ = false;
};

}  // namespace tx::cpu
