// Carving buffers out of a workspace that the caller allocated.
#pragma once

#include "core/math.h"

namespace tx::cpu {

// With a null base it only counts, so one piece of code both sizes a workspace and lays it out.
class Arena {
 public:
  TX_INLINE explicit Arena(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  // Buffers start on cache lines if the base does, as torch's allocations do.
  template <class T = float>
  TX_INLINE T* take(int64_t count) {
    char* start = base_ ? base_ + bytes_ : nullptr;
    bytes_ += round_up<int64_t>(count * sizeof(T), 64);
    return reinterpret_cast<T*>(start);
  }

  TX_INLINE int64_t bytes() const { return bytes_; }

 private:
  char* base_;
  int64_t bytes_ = 0;
};

// Asks Linux to back a large workspace with huge pages. The allocator maps one afresh for every call, and faulting it
// in small pages can take half as long as the kernel itself.
void prefer_huge_pages(void* workspace, int64_t bytes);

}  // namespace tx::cpu
