// The prior of a row whose observations are too few, chosen by one team. See thesis_ext/projection/default_prior.py,
// which does the same in PyTorch for the paths that may wait for the device.
#pragma once

#include "cuda/projection.h"
#include "cuda/team.cuh"

namespace tx::cuda {

// In how many deviations of the typical latents a row's latent lies from their mean, as a root mean square.
__device__ __forceinline__ float deviation(const WarpTeam& team, const DefaultPrior& prior, int64_t row, int dim,
                                           const float* latent) {
  const float* const mean = prior.centres + row * prior.centre_stride;
  const float squares = team.sum(dim, [&](int i) {
    const float offset = (latent[i] - mean[i]) / prior.spread[i];
    return offset * offset;
  });
  return sqrtf(squares / float(dim));
}

// Whether the answer without a prior is under-determined, and shows it.
__device__ __forceinline__ bool is_underdetermined(const WarpTeam& team, const DefaultPrior& prior, int64_t row,
                                                   int dim, const float* latent, int observed) {
  return observed < prior.enough && (observed <= dim || deviation(team, prior, row, dim, latent) > prior.far);
}

// Writes a row's strengths, and returns the most that a fit under them may cost. `misfit` is that without a prior, and
// `excess` what a typical point costs against their mean.
__device__ __forceinline__ float choose_strengths(const WarpTeam& team, const DefaultPrior& prior, int64_t row, int dim,
                                                  int observed, float misfit, float excess) {
  const float signal = excess / float(observed);
  float noise = prior.noise_share * (signal > 0 && is_finite(signal) ? signal : 0.0f);
  if (observed > dim) noise = lesser(prior.slack * misfit / float(observed - dim), noise);
  if (prior.dispersion > 0) noise = prior.dispersion;
  team.each(dim, [&](int i) {
    prior.chosen[row * dim + i] = exp2f(rintf(log2f(noise / (prior.spread[i] * prior.spread[i]))));
  });
  return misfit + prior.slack * float(observed) * noise;
}

// False where the observations keep the latent far in spite of the prior, and so refute it.
__device__ __forceinline__ bool is_plausible(const WarpTeam& team, const DefaultPrior& prior, int64_t row, int dim,
                                             const float* latent) {
  return deviation(team, prior, row, dim, latent) <= 2 * prior.far;
}

}  // namespace tx::cuda
