// Algorithm 1 as the thesis ran it: Adam on the unsquared distance, in stages, returning the last iterate.
#pragma once

#include "core/solver.h"

namespace tx {

template <class T>
struct Adam {
  Latent<T> latent;
  int steps;
  // [steps, 3], with k counting from 1 in each stage: rate / (1 - 0.9^k), 1 / sqrt(1 - 0.999^k), and 0 where k is 1 and
  // the moments are forgotten, else 1.
  const T* schedule;

  struct Scalars {
    T last_value, size;
    int32_t evaluations;
  };

  // The state: the latent, the two moments, the scalars.
  TX_INLINE int state_size() const { return 3 * latent.dim + int(sizeof(Scalars) / sizeof(T)); }

  template <class Team>
  TX_INLINE void begin(const Team& team, T* state, const T* start, T size) const {
    const int dim = latent.dim;
    team.each(dim, [&](int i) {
      state[i] = latent.confine(i, start[i]);
      state[dim + i] = state[2 * dim + i] = 0;
    });
    team.publish(state + 3 * dim, Scalars{0, size, 0});
  }

  template <class Team>
  TX_INLINE Outcome<T> advance(const Team& team, T* state, T value, T* gradient) const {
    const int dim = latent.dim;
    T *t = state, *mean = state + dim, *square = state + 2 * dim;
    const Scalars before = read_scalars<Scalars>(state + 3 * dim);
    const int step = before.evaluations;
    value = latent.add_prior(team, t, value, gradient);
    if (!is_finite(value)) return {Status::kNotFinite, step + 1, value};
    if (step == steps) {
      // Adam has no stopping rule. It counts as converged if its last step left the value as it was.
      const bool settled = magnitude(value - before.last_value) <= T(1e-5) * value + T(1e-13) * before.size;
      return {settled ? Status::kConverged : Status::kOutOfSteps, step + 1, value};
    }
    const T rate = schedule[3 * step], unbias = schedule[3 * step + 1], keep = schedule[3 * step + 2];
    const T to_unsquared = value > 0 ? 1 / Math<T>::sqrt(2 * value) : 0;
    team.each(dim, [&](int i) {
      const T g = gradient[i] * to_unsquared;
      const T m = T(0.9) * keep * mean[i] + T(0.1) * g, v = T(0.999) * keep * square[i] + T(0.001) * g * g;
      mean[i] = m;
      square[i] = v;
      t[i] = latent.confine(i, t[i] - rate * m / (Math<T>::sqrt(v) * unbias + T(1e-8)));
    });
    team.publish(state + 3 * dim, Scalars{value, before.size, step + 1});
    return {Status::kRunning, step + 1, value};
  }
};

}  // namespace tx
