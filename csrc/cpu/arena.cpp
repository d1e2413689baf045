#include "cpu/arena.h"

#include <sys/mman.h>

namespace tx::cpu {

void prefer_huge_pages([[maybe_unused]] void* workspace, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(workspace);
  const uintptr_t first = round_up(address, kPage), last = (address + bytes) / kPage * kPage;
  // It is only advice, so a refusal is no error.
  if (last > first + kPage) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace tx::cpu
