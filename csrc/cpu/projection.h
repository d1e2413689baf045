// The projection's CPU kernels. See core/projection.h for what they compute.
#pragma once

#include "core/projection.h"
#include "cpu/interrupt.h"
#include "cpu/isa.h"

namespace tx::cpu {

// A kernel that takes a Launch returns the bytes of workspace it needs, and runs only if it is given a workspace.
struct Launch {
  int threads;
  void* workspace;
  Interrupt* interrupt = nullptr;
};

template <Isa>
int64_t packed_mlp_size(const Mlp& mlp);  // In floats.

template <Isa>
void pack_mlp(const PackParams& params, int threads);

// Returns the bytes that `mlp.quantized` needs, 0 if no layer gains from it, and fills it from `mlp.packed` if not
// null.
template <Isa>
int64_t quantize_mlp(const Mlp& mlp);

template <Isa>
int64_t decode(const DecodeParams& params, Launch launch);

template <Isa>
int64_t nearest(const NearestParams& params, Launch launch);

template <Isa>
int64_t solve_adam(const SolveParams<Adam<float>>& params, Launch launch);

template <Isa>
int64_t solve_quasi_newton(const SolveParams<QuasiNewton<float>>& params, Launch launch);

// Next to autograd's evaluation the step costs little, so it is built for the baseline instruction set alone.
template <class T, class Solver>
void step(const StepParams<T, Solver>& params) {
  for (int64_t i = 0; i < params.count; ++i) params.run(SoloTeam{}, i);
}

}  // namespace tx::cpu
