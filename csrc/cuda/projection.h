// The projection's CUDA kernels. See core/projection.h for what they compute.
#pragma once

#include "core/projection.h"
#include "cuda/launch.h"

namespace tx::cuda {

int64_t packed_mlp_size(const Mlp& mlp);  // In floats.
int64_t pack_mlp(const PackParams& params, Launch launch);

// The shared memory that one row takes. A device with less cannot run the kernel.
int64_t search_row_bytes(const Mlp& mlp);
int64_t decode_row_bytes(const Mlp& mlp);
int64_t nearest_row_bytes(const Mlp& mlp);

int64_t decode(const DecodeParams& params, Launch launch);
int64_t nearest(const NearestParams& params, Launch launch);

template <class Solver>
int64_t search(const SearchParams<Solver>& params, Launch launch);

template <class T, class Solver>
int64_t run_phase(const PhaseParams<T, Solver>& params, Launch launch);

}  // namespace tx::cuda
