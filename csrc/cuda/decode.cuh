// Reporting how well a decoded latent fits.
#pragma once

#include "cuda/rounds.cuh"

namespace tx::cuda {

struct Fits {
  float *distances, *objectives;  // [rows]

  __device__ __forceinline__ void write(const WarpTeam& team, const Slot& slot, RowLoss<float> loss,
                                        const Prior<float>& prior, int dim) const {
    const float penalty = prior.of_row(slot.row).value(team, dim, slot.latent);
    if (team.leads()) distances[slot.row] = sqrtf(loss.squares), objectives[slot.row] = loss.value + penalty;
  }
};

}  // namespace tx::cuda
