// What the bindings know of CUDA. This header and the launchers' declarations include none of CUDA's own.
#pragma once

#include <stdint.h>

namespace tx::cuda {

// A launcher that takes a Launch returns the bytes of workspace it needs, and runs only if it is given a workspace.
// It never allocates or synchronises, so a CUDA graph can capture it.
struct Launch {
  int device;
  void* stream;
  void* workspace;
};

struct Limits {
  int multiprocessors;
  int shared_bytes;  // The most that one block can have.
};

Limits limits(int device);

// The name of the CUDA error that keeps the kernels from running on this device, or "" if there is none.
const char* probe(int device);

}  // namespace tx::cuda
