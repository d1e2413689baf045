// Decoding one latent for each row, as work for cuda/rounds.cuh.
#pragma once

#include "cuda/rounds.cuh"

namespace tx::cuda {

struct Decoding {
  const DecodeParams& p;
  int dim;

  __device__ __forceinline__ Rounds::Job take(const WarpTeam&, Slot&, int row) const {
    return {p.latents + int64_t{row} * dim, row};
  }

  __device__ __forceinline__ const float* next(const WarpTeam& team, Slot& slot, RowLoss<float> loss, float*) const {
    if (!p.observed.targets) return nullptr;
    const float penalty = p.prior.of_row(slot.row).value(team, dim, slot.latent);
    if (team.leads()) p.distances[slot.row] = sqrtf(loss.squares), p.objectives[slot.row] = loss.value + penalty;
    return nullptr;
  }
};

}  // namespace tx::cuda
