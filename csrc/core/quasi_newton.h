// The default solver: preconditioned, projected L-BFGS with one evaluation per step.
//
// A step's length is measured by its "reach", the decrease that the gradient predicts for it. Reach has the units of
// the objective, so nothing here depends on the scale of the latents.
#pragma once

#include "core/solver.h"

namespace tx {

template <class T>
struct QuasiNewton {
  Latent<T> latent;
  int max_evaluations;
  T tolerance;      // Stop when the predicted decrease falls below this fraction of the value.
  const T* metric;  // The first guess at the inverse Hessian: [dim, dim] and symmetric, or one number.
  bool dense_metric;

  struct Scalars {
    T value, first_value, size;
    T scale;        // Multiplies the metric, to match the curvature last seen.
    T least, most;  // Limits on the next step's reach.
    T last_reach;
    int32_t evaluations, pairs, next_pair;
  };

  // One slot more than the pairs remembered, so that a candidate pair overwrites none of them.
  TX_INLINE int slots() const { return lesser(2 * latent.dim, 16) + 1; }

  TX_INLINE int state_size() const {
    return (5 + 2 * slots()) * latent.dim + 2 * slots() + int(sizeof(Scalars) / sizeof(T));
  }

  template <class Team>
  TX_INLINE void begin(const Team& team, T* state, const T* start, T size) const {
    team.each(latent.dim, [&](int i) { state[i] = latent.confine(i, start[i]); });
    team.publish(view(state).scalars, Scalars{0, 0, size, 1, 0, 0, 0, 0, 0, 0});
  }

  template <class Team>
  TX_INLINE Outcome<T> advance(const Team& team, T* state, T value, T* gradient) const {
    const View v = view(state);
    Scalars s = read_scalars<Scalars>(v.scalars);
    value = latent.add_prior(team, v.trial, value, gradient);
    const bool finite = is_finite(value + team.sum(latent.dim, [&](int i) { return gradient[i] * 0; }));
    if (++s.evaluations == 1) {
      if (!finite) return {Status::kNotFinite, 1, value};
      s.first_value = value;
      accept(team, v, s, value, gradient);
    } else if (finite) {
      judge(team, v, s, value, gradient);
    } else {
      s.least = 0;
      s.most = s.last_reach / 4;
    }
    const Status status = propose(team, v, s);
    if (status != Status::kRunning) team.each(latent.dim, [&](int i) { v.trial[i] = v.best[i]; });
    team.publish(v.scalars, s);
    return {status, s.evaluations, s.value};
  }

 private:
  struct View {
    T *trial, *best, *gradient, *direction, *scratch;  // [dim]; `gradient` is that at `best`.
    T *moves, *turns;                                  // [slots, dim]: changes of latent and of gradient.
    T *inverse_curvatures, *weights;                   // [slots]
    T* scalars;
  };

  TX_INLINE View view(T* state) const {
    const int d = latent.dim, n = slots();
    T *pairs = state + 5 * d, *tail = pairs + 2 * n * d;
    return {state, state + d,     state + 2 * d, state + 3 * d, state + 4 * d,
            pairs, pairs + n * d, tail,          tail + n,      tail + 2 * n};
  }

  template <class Team>
  TX_INLINE T dot(const Team& team, const T* a, const T* b) const {
    return team.sum(latent.dim, [&](int i) { return a[i] * b[i]; });
  }

  // to = scale * metric * from.
  template <class Team>
  TX_INLINE void precondition(const Team& team, const T* from, T scale, T* __restrict__ to) const {
    const int dim = latent.dim;
    if (!dense_metric) return team.each(dim, [&](int i) { to[i] = scale * metric[0] * from[i]; });
    team.sync();
    team.each(dim, [&](int i) { to[i] = 0; });
    for (int j = 0; j < dim; ++j) {
      const T weight = scale * from[j], *row = metric + j * dim;
      team.each(dim, [&](int i) { to[i] += weight * row[i]; });
    }
    team.sync();
  }

  // How far rounding can move the value.
  TX_INLINE T noise(const Scalars& s) const {
    return 4 * kEpsilon<T> * (s.value + Math<T>::sqrt(s.value) * Math<T>::sqrt(s.size));
  }

  template <class Team>
  TX_INLINE void accept(const Team& team, const View& v, Scalars& s, T value, const T* gradient) const {
    team.each(latent.dim, [&](int i) {
      v.best[i] = v.trial[i];
      v.gradient[i] = gradient[i];
    });
    s.value = value;
    s.most = 2 * value;  // A longer step would predict a value below zero.
  }

  // Accepts or rejects the trial, and learns from it either way: a rejected step across a ReLU's kink shows the kink.
  template <class Team>
  TX_INLINE void judge(const Team& team, const View& v, Scalars& s, T value, const T* gradient) const {
    T *move = v.moves + s.next_pair * latent.dim, *turn = v.turns + s.next_pair * latent.dim;
    team.each(latent.dim, [&](int i) {
      move[i] = v.trial[i] - v.best[i];
      turn[i] = latent.is_held(i, v.best[i], v.gradient[i]) ? 0 : gradient[i] - v.gradient[i];
    });
    const T reach = greater(-dot(team, v.gradient, move), T(0)), curvature = dot(team, move, turn);
    // Gradients still resolve a change that rounding hides in the values.
    const bool resolved = magnitude(value - s.value) > noise(s);
    const T change = resolved ? value - s.value : curvature / 2 - reach;
    const bool accepted = change < T(-1e-4) * reach && value <= s.first_value;
    const bool convex = curvature > T(0.05) * reach;

    // A step that overshot by far says little about the curvature here.
    if (convex && (accepted || change < 4 * reach)) {
      precondition(team, turn, T(1), v.scratch);
      const T scale = curvature / dot(team, turn, v.scratch);
      if (is_finite(scale) && scale > 0 && is_finite(1 / curvature)) {
        team.publish(v.inverse_curvatures + s.next_pair, 1 / curvature);
        s.scale = scale;
        s.pairs = lesser(s.pairs + 1, slots() - 1);
        s.next_pair = s.next_pair + 1 == slots() ? 0 : s.next_pair + 1;
      }
    }
    s.least = accepted && !convex && resolved ? 4 * reach : 0;  // Still falling steeply: lengthen the stride.
    if (accepted) return accept(team, v, s, value, gradient);
    // Back off to the minimum of the parabola through what is known.
    const T fraction = change > 0 ? reach / (2 * (change + reach)) : T(0.5);
    s.most = s.last_reach * greater(fraction, T(0.1));
  }

  // The two-loop recursion over the coordinates that no bound holds. Returns the reach of the full step.
  template <class Team>
  TX_INLINE T find_direction(const Team& team, const View& v, const Scalars& s) const {
    const int dim = latent.dim, count = slots();
    T *q = v.scratch, *r = v.direction;
    team.each(dim, [&](int i) { q[i] = latent.is_held(i, v.best[i], v.gradient[i]) ? 0 : v.gradient[i]; });
    int slot = s.next_pair;
    for (int k = 0; k < s.pairs; ++k) {
      slot = (slot == 0 ? count : slot) - 1;
      const T weight = v.inverse_curvatures[slot] * dot(team, v.moves + slot * dim, q), *turn = v.turns + slot * dim;
      team.publish(v.weights + slot, weight);
      team.each(dim, [&](int i) { q[i] -= weight * turn[i]; });
    }
    precondition(team, q, s.scale, r);
    for (int k = 0; k < s.pairs; ++k, slot = slot + 1 == count ? 0 : slot + 1) {
      const T weight = v.weights[slot] - v.inverse_curvatures[slot] * dot(team, v.turns + slot * dim, r);
      const T* move = v.moves + slot * dim;
      team.each(dim, [&](int i) { r[i] += weight * move[i]; });
    }
    if (latent.bounds) team.each(dim, [&](int i) { r[i] = latent.is_held(i, v.best[i], v.gradient[i]) ? 0 : r[i]; });
    return dot(team, v.gradient, r);
  }

  // Writes the next latent to try, or says why to stop.
  template <class Team>
  TX_INLINE Status propose(const Team& team, const View& v, Scalars& s) const {
    const T floor = kEpsilon<T> * kEpsilon<T> * (4 * s.size + s.first_value);
    if (s.value <= floor) return Status::kConverged;
    T full;
    for (;; s.pairs = 0) {  // Rounding can spoil the pairs; the metric alone always points downhill.
      full = find_direction(team, v, s);
      if (s.pairs == 0 || (full > 0 && is_finite(full))) break;
    }
    if (!is_finite(full)) return Status::kNotFinite;
    if (full <= 0) return Status::kConverged;

    // One short step may only show a poor model, so the step before it must have been fairly short too. Nothing asks
    // the gradient to vanish: on a kink it does not, and rejected steps shorten the reach instead.
    const T reach = lesser(greater(full, s.least), s.most), enough = 2 * (tolerance * s.value + floor);
    if (s.evaluations > 1 && s.least == 0 && reach <= enough && s.last_reach <= 4 * enough) return Status::kConverged;
    if (s.evaluations >= max_evaluations) return Status::kOutOfSteps;
    const T length = reach / full;
    team.each(latent.dim, [&](int i) { v.trial[i] = latent.confine(i, v.best[i] - length * v.direction[i]); });
    s.last_reach = reach;
    return Status::kRunning;
  }
};

}  // namespace tx
