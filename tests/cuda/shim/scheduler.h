// Running a grid: blocks one after another in a shuffled order, and each block's threads as fibers.
#pragma once

#include <string>

#include "cuda_runtime.h"

namespace shim {

constexpr int kSharedCapacity = 256 * 1024;

// What the tests may set and read, through ctypes. `Controls` in tests/cuda/shim/__init__.py has the same fields.
struct Controls {
  int64_t multiprocessors, shared_bytes;
  int64_t load_error;       // What loading a kernel returns.
  int64_t seed;             // Of the order of blocks and threads. Each launch advances it.
  int64_t skipped_barrier;  // Which of the launch's barriers, numbered by first use, is left out; -1 for none.
  int64_t absent_lane;      // Which lane leaves out the operations of `wmma`; -1 for none.
  int64_t current_device;
  int64_t launches, waits;                                         // A wait is one block's at one barrier.
  int64_t registers;                                               // That every kernel claims to need for each thread.
  int64_t device, stream, blocks, threads, shared_used, barriers;  // Of the last launch.
};

extern "C" __attribute__((visibility("default"))) Controls shim_controls;

// Waits for the whole warp. The last lane to come runs `complete` on all the lanes' `call`s, which returns null or what
// was wrong with them.
using Collective = const char* (*)(void* const* calls);
void warp_collective(void* call, Collective complete, Site site);

// Returns what the kernel did wrong, or "".
std::string run_grid(const cudaLaunchConfig_t& config, void (*body)(void*), void* context);

}  // namespace shim
