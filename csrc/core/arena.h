// Carving buffers out of a workspace that the caller allocated.
#pragma once

#include "core/math.h"

namespace tx {

// With a null base it only counts, so one piece of code both sizes a workspace and lays it out.
class Arena {
 public:
  TX_INLINE explicit Arena(void* base = nullptr, int line = 64) : base_(static_cast<char*>(base)), line_(line) {}

  // Buffers start on cache lines of `line` bytes if the base does, as torch's allocations do.
  template <class T = float>
  TX_INLINE T* take(int64_t count) {
    char* start = base_ ? base_ + bytes_ : nullptr;
    bytes_ += round_up<int64_t>(count * sizeof(T), line_);
    return reinterpret_cast<T*>(start);
  }

  TX_INLINE int64_t bytes() const { return bytes_; }

 private:
  char* base_;
  int64_t line_, bytes_ = 0;
};

}  // namespace tx
