// Algorithm 1 as the thesis ran it: Adam on the unsquared distance, in stages, returning the last iterate.
#pragma once

#include "core/solver.h"

namespace tx {

template <class T>
struct Adam {
  Box<T> box;
  bool non_negative;  // Whether the loss is known never to be negative. If so, Adam descends the objective's root.
  int steps;
  // [steps, 3], with k counting from 1 in each stage: rate / (1 - 0.9^k), 1 / sqrt(1 - 0.999^k), and 0 where k is 1 and
  // the moments are forgotten, else 1.
  const T* schedule;

  struct Scalars {
    T last_value;
    int32_t step;
    int32_t has_gradient;  // Whether the loss's gradient has ever been other than zero.
  };

  // The state: the latent, the two moments, the scalars.
  TX_INLINE int state_size() const { return 3 * box.dim + int(sizeof(Scalars) / sizeof(T)); }

  TX_INLINE const T* answer(const T* state) const { return state; }

  template <class Team>
  TX_INLINE void begin(const Team& team, T* state, const T* start) const {
    const int dim = box.dim;
    team.each(dim, [&](int i) {
      state[i] = box.confine(i, start[i]);
      state[dim + i] = state[2 * dim + i] = 0;
    });
    team.publish(state + 3 * dim, Scalars{0, 0, false});
  }

  template <class Team>
  TX_INLINE Outcome<T> advance(const Team& team, T* state, const Prior<T>& prior, Evaluation<T> loss,
                               T* gradient) const {
    const int dim = box.dim;
    T *t = state, *mean = state + dim, *square = state + 2 * dim;
    const Scalars before = read_scalars<Scalars>(state + 3 * dim);
    const int step = before.step;
    const T value = loss.value + prior.value(team, dim, t);
    if (!is_finite(value)) return {Status::kNotFinite, value};
    const bool has_gradient = before.has_gradient || team.sum(dim, [&](int i) { return magnitude(gradient[i]); }) != 0;
    if (step == steps) {
      // Adam has no stopping rule. It counts as converged if its last step left the value as it was.
      const T slack = T(1e-5) * magnitude(value) + kEpsilon<T> * loss.sensitivity;
      if (!(magnitude(value - before.last_value) <= slack)) return {Status::kOutOfSteps, value};
      return {has_gradient || loss.sensitivity == 0 ? Status::kConverged : Status::kStalled, value};
    }
    prior.add_gradient(team, dim, t, gradient);
    const T rate = schedule[3 * step], bias_correction = schedule[3 * step + 1], keep = schedule[3 * step + 2];
    const T root_derivative = !non_negative ? T(1) : value > 0 ? T(0.5) / Math<T>::sqrt(value) : T(0);
    team.each(dim, [&](int i) {
      const T g = gradient[i] * root_derivative;
      const T m = T(0.9) * keep * mean[i] + T(0.1) * g, v = T(0.999) * keep * square[i] + T(0.001) * g * g;
      mean[i] = m;
      square[i] = v;
      t[i] = box.confine(i, t[i] - rate * m / (Math<T>::sqrt(v) * bias_correction + T(1e-8)));
    });
    team.publish(state + 3 * dim, Scalars{value, step + 1, has_gradient});
    return {Status::kRunning, value};
  }

  // A schedule that has ended does not go on.
  template <class Team>
  TX_INLINE Status recheck(const Team&, T*, Status status, T) const {
    return status;
  }
};

}  // namespace tx
