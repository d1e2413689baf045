// The projection's CPU kernels. See core/projection.h for what they compute.
#pragma once

#include "core/projection.h"
#include "cpu/interrupt.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace tx::cpu {

// A kernel that takes a Launch returns the bytes of workspace it needs, and runs only if it is given a workspace.
struct Launch {
  int threads;
  void* workspace;
  Interrupt* interrupt = nullptr;
};

// The floats that one of an operation's buffers takes for each job, on any instruction set.
TX_INLINE int64_t buffer_size(const Op& op) { return int64_t{op.sites} * round_up(op.width, 16); }

template <Isa>
int64_t packed_program_size(const Program& program);  // In floats.

template <Isa>
void pack_program(const PackParams& params, int threads);

// Returns the bytes that `program.quantized` needs, 0 if no matrix gains from it, and fills it from `program.packed` if
// not null.
template <Isa>
int64_t quantize_program(const Program& program);

template <Isa>
int64_t decode(const DecodeParams& params, Launch launch);

template <Isa>
int64_t nearest(const NearestParams& params, Launch launch);

template <Isa>
int64_t search_adam(const SearchParams<Adam<float>>& params, Launch launch);

template <Isa>
int64_t search_quasi_newton(const SearchParams<QuasiNewton<float>>& params, Launch launch);

// Returns how many items need attention. Next to a decoder's evaluation a phase costs little, so it is built for the
// baseline instruction set alone.
template <class T, class Solver>
int64_t run_phase(const PhaseParams<T, Solver>& params, int threads) {
  constexpr int64_t kCoordinatesPerWorker = 4096;
  const int64_t useful = params.count * params.descent.dim() / kCoordinatesPerWorker;
  const int workers = static_cast<int>(clamp<int64_t>(useful, 1, threads));
  int64_t total = 0;
  for_each_worker(workers, [&](int worker) {
    int64_t found = 0;
    const int64_t first = params.count * worker / workers, last = params.count * (worker + 1) / workers;
    for (int64_t i = first; i < last; ++i) found += params.run(SoloTeam{}, i);
    __atomic_fetch_add(&total, found, __ATOMIC_RELAXED);
  });
  return total;
}

}  // namespace tx::cpu
