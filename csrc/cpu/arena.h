// The CPU's workspaces.
#pragma once

#include "core/arena.h"

namespace tx::cpu {

// Asks Linux to back a large workspace with huge pages. The allocator maps one afresh for every call, and faulting it
// in small pages can take half as long as the kernel itself.
void prefer_huge_pages(void* workspace, int64_t bytes);

}  // namespace tx::cpu
