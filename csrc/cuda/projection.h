// The projection's CUDA kernels. See core/projection.h for what they compute.
#pragma once

#include "core/projection.h"
#include "cuda/launch.h"

namespace tx::cuda {

// The floats that one of an operation's buffers takes in a row, which is one site of one job.
TX_INLINE int64_t buffer_size(const Op& op) { return round_up(op.width, 4); }

int64_t packed_program_size(const Program& program);  // In floats.
int64_t pack_program(const PackParams& params, Launch launch);

// The shared memory that one row takes. A device with less cannot run the kernel.
int64_t search_row_bytes(const Program& program);
int64_t decode_row_bytes(const Program& program);
int64_t nearest_row_bytes(const Program& program);

int64_t decode(const DecodeParams& params, Launch launch);
int64_t nearest(const NearestParams& params, Launch launch);

template <class Solver>
int64_t search(const SearchParams<Solver>& params, Launch launch);

template <class T, class Solver>
int64_t run_phase(const PhaseParams<T, Solver>& params, Launch launch);

}  // namespace tx::cuda
