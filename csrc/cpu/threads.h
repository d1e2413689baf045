// Running kernels on PyTorch's threads, without linking PyTorch.
#pragma once

#include <stdint.h>

#include "core/math.h"

namespace tx::cpu {

// The signature of `torch_parallel_for` in PyTorch's stable C interface.
using ParallelFor = int32_t (*)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*),
                                void* context);

// Until this is called, workers run one after another.
void set_parallel_for(ParallelFor function);

void run_workers(int workers, void (*body)(int worker, void* context), void* context);

// Calls `body(worker)` once for each worker in [0, workers), with denormals flushed to zero. Workers may run one after
// another, so none may wait for another. `body` must not throw.
template <class Body>
TX_INLINE void for_each_worker(int workers, Body body) {
  run_workers(workers, [](int worker, void* context) { (*static_cast<Body*>(context))(worker); }, &body);
}

// Hands out the numbers 0, 1, 2, ... to workers, each once.
class Tickets {
 public:
  TX_INLINE int64_t take(int64_t count = 1) { return __atomic_fetch_add(&next_, count, __ATOMIC_RELAXED); }

 private:
  alignas(64) int64_t next_ = 0;
};

}  // namespace tx::cpu
