// The default solver: preconditioned, projected L-BFGS with one evaluation per step.
//
// A step's length is measured by its predicted decrease, -gradient . step. That has the units of the objective, so
// nothing here depends on the scale of the latents. There is no inner line search: a trial that fails the Armijo
// condition is rejected, and shortens the next one. `QuasiNewtonReference` in thesis_ext/projection/reference.py takes
// the same steps in plain PyTorch.
//
// The preconditioner is shared by all rows and may be wrong for one, so a job makes two checks before it stops:
// - A confirmation step with the other initial inverse Hessian: the job's own diagonal estimate in place of the
//   preconditioner, or the reverse. If that finds a decrease, the job goes on with it.
// - A probe, which is one long step in any coordinates whose gradient has always been zero.
#pragma once

#include "core/curvature.h"

namespace tx {

template <class T>
struct QuasiNewton {
  Box<T> box;
  bool non_negative;  // Whether the loss is known never to be negative.
  int max_evaluations;
  T tolerance;  // Stop when the predicted decrease falls below this fraction of the value.
  T close_fit;  // The value, over the sensitivity, below which the tolerance tightens.
  T precision;  // The relative error of a prediction.
  // The initial inverse Hessian: [dim, dim] and symmetric; or null for the identity.
  const T* preconditioner;

  enum Trial : uint8_t { kStart, kStep, kConfirmation, kProbe };

  struct Scalars {
    T value, sensitivity;  // At the best latent.
    T first_value;
    T scale;                       // Multiplies the preconditioner, to match the curvature last seen.
    T min_decrease, max_decrease;  // Limits on the next step's predicted decrease.
    T last_decrease;
    T confirmed_value;  // At the last confirmation step.
    typename CurvaturePairs<T>::Ring ring;
    int32_t evaluations;
    Trial trial;         // What the latent being evaluated is for.
    bool uses_diagonal;  // The row's own diagonal has replaced the preconditioner.
    bool bad_trial;      // The last step gave NaN, or rose where both its gradients said that it would fall.
    bool stalled;        // The stop being checked is not at a minimum.
  };

  TX_INLINE int state_size() const {
    return kVectors * box.dim + CurvaturePairs<T>::size(box.dim) + int(sizeof(Scalars) / sizeof(T));
  }

  TX_INLINE const T* answer(const T* state) const { return state + box.dim; }

  template <class Team>
  TX_INLINE void begin(const Team& team, T* state, const T* start) const {
    const View v = view(state);
    team.each(box.dim, [&](int i) { v.trial[i] = v.best[i] = box.confine(i, start[i]), v.gradient_sum[i] = 0; });
    team.publish(v.scalars, Scalars{0, 0, -T(INFINITY), 1, 0, 0, 0, 0, {0, 0}, 0, kStart, false, false, false});
  }

  template <class Team>
  TX_INLINE Outcome<T> advance(const Team& team, T* state, const Prior<T>& prior, Evaluation<T> loss,
                               T* gradient) const {
    const View v = view(state);
    Scalars s = read_scalars<Scalars>(v.scalars);
    ++s.evaluations;
    if (s.trial == kProbe) s.stalled = s.stalled || is_discontinuous(team, v, s, prior, loss.value, gradient);
    team.each(box.dim, [&](int i) { v.gradient_sum[i] += magnitude(gradient[i]); });
    loss.value += prior.value(team, box.dim, v.trial);
    prior.add_gradient(team, box.dim, v.trial, gradient);
    const bool finite = is_finite(loss.value + team.sum(box.dim, [&](int i) { return gradient[i] * 0; }));
    if (s.trial == kStart && !finite) return {Status::kNotFinite, loss.value};

    bool goes_on = true;
    if (s.trial == kStart || s.trial == kProbe) {
      goes_on = s.trial == kStart || (finite && !s.stalled && loss.value < s.value - noise(s));
      if (goes_on) restart(team, v, s, loss, gradient);
    } else {
      const T line_decrease = finite ? assess_trial(team, v, s, loss, gradient) : backtrack(s);
      if (s.trial == kConfirmation) goes_on = line_decrease > 2 * stop_threshold(s);
    }
    const Status status = goes_on ? propose(team, v, s) : s.trial == kProbe ? final_status(s) : probe(team, v, s);
    team.publish(v.scalars, s);
    return {status, s.value};
  }

  // Resumes from the answer, unless the job has converged and `objective`, measured exactly, is the value that it saw.
  template <class Team>
  TX_INLINE Status recheck(const Team& team, T* state, Status status, T objective) const {
    const View v = view(state);
    Scalars s = read_scalars<Scalars>(v.scalars);
    if (status == Status::kConverged && magnitude(objective - s.value) <= stop_threshold(s) / 4) return status;
    if (s.evaluations >= max_evaluations) return Status::kOutOfSteps;
    team.each(box.dim, [&](int i) { v.trial[i] = v.best[i]; });
    s.trial = kStart, s.uses_diagonal = false;
    // After a large change it was another function, whose curvature is of no use.
    if (!(magnitude(objective - s.value) <= reducible(s) / 100)) s.ring.count = 0, s.scale = 1;
    team.publish(v.scalars, s);
    return Status::kRunning;
  }

 private:
  static constexpr int kVectors = 6;

  struct View {
    T *trial, *best, *gradient, *direction, *scratch;  // [dim]; `gradient` is that at `best`.
    T* gradient_sum;                                   // [dim]: the sum of the loss's absolute gradients so far.
    CurvaturePairs<T> pairs;
    T* scalars;
  };

  TX_INLINE View view(T* state) const {
    const int d = box.dim;
    T* pairs = state + kVectors * d;
    return {state,         state + d,     state + 2 * d, state + 3 * d,
            state + 4 * d, state + 5 * d, {d, pairs},    pairs + CurvaturePairs<T>::size(d)};
  }

  // How far rounding can move the value.
  TX_INLINE T noise(const Scalars& s) const { return 4 * precision * (magnitude(s.value) + s.sensitivity); }

  // The part of the value that a step can change. An outlier, or a user's loss, may add any constant to the value, but
  // adds little to the sensitivity.
  TX_INLINE T reducible(const Scalars& s) const { return lesser(magnitude(s.value), s.sensitivity); }

  // How far the value may yet fall.
  TX_INLINE T possible_decrease(const Scalars& s) const {
    const T bound = non_negative || s.sensitivity == 0 ? magnitude(s.value) : s.sensitivity;
    return bound > 0 ? bound : T(1);
  }

  // The value that is left when the residuals are nothing but rounding errors.
  TX_INLINE T rounding_floor(const Scalars& s) const {
    const T rounding = 2 * precision * s.sensitivity;
    return rounding * (rounding / possible_decrease(s));
  }

  // The predicted decrease below which to stop. On a parabola, a step gains half of its predicted decrease.
  //
  // Directions of low curvature hide a decrease in proportion to the signal, and to how far the value has fallen. So
  // the tolerance tightens where the value is a small part of either.
  TX_INLINE T stop_threshold(const Scalars& s) const {
    const T misfit = reducible(s) / (close_fit * s.sensitivity),
            left = non_negative ? 30 * s.value / s.first_value : T(1);
    const T tight = tolerance * lesser(lesser(T(1), misfit * misfit), left);
    return 2 * (greater(tight, lesser(tolerance, T(1e-6))) * reducible(s) + rounding_floor(s));
  }

  template <class Team>
  TX_INLINE void accept(const Team& team, const View& v, Scalars& s, Evaluation<T> loss, const T* gradient) const {
    team.each(box.dim, [&](int i) { v.best[i] = v.trial[i], v.gradient[i] = gradient[i]; });
    s.value = loss.value, s.sensitivity = loss.sensitivity;
    // A longer step would predict a value below zero. Without a preconditioner that knows the loss's curvature, long
    // steps leap to worse minima.
    s.max_decrease = (!non_negative ? T(0.1) : preconditioner ? 2 : T(0.4)) * possible_decrease(s);
  }

  template <class Team>
  TX_INLINE void restart(const Team& team, const View& v, Scalars& s, Evaluation<T> loss, const T* gradient) const {
    accept(team, v, s, loss, gradient);
    s.first_value = greater(s.first_value, s.value);
    s.min_decrease = 0, s.last_decrease = s.confirmed_value = T(INFINITY), s.bad_trial = false;
  }

  TX_INLINE T backtrack(Scalars& s) const {
    s.min_decrease = 0, s.max_decrease = s.last_decrease / 4, s.bad_trial = true;
    return T(INFINITY);
  }

  // Accepts or rejects the trial, and learns from it either way: a rejected step across a ReLU's kink shows the kink.
  // Returns the predicted decrease of the best step along the same line, or infinity if the trial does not tell.
  template <class Team>
  TX_INLINE T assess_trial(const Team& team, const View& v, Scalars& s, Evaluation<T> loss, const T* gradient) const {
    const int dim = box.dim;
    T *step = v.pairs.step(s.ring.next), *gradient_change = v.pairs.gradient_change(s.ring.next);
    team.each(dim, [&](int i) {
      step[i] = v.trial[i] - v.best[i];
      gradient_change[i] = box.is_held(i, v.best[i], v.gradient[i]) ? 0 : gradient[i] - v.gradient[i];
    });
    const T predicted = greater(-dot(team, dim, v.gradient, step), T(0)),
            curvature = dot(team, dim, step, gradient_change);
    // Gradients still resolve a change that rounding hides in the values.
    const T change = magnitude(loss.value - s.value) > noise(s) ? loss.value - s.value : curvature / 2 - predicted;
    const bool accepted = change < T(-1e-4) * predicted && loss.value <= s.first_value;
    const bool convex = curvature > T(0.05) * predicted;

    // A step that overshot by far says little about the curvature here.
    const bool overshot = change >= greater(4 * predicted, T(0.03) * reducible(s));
    if (convex && !overshot && is_finite(1 / curvature)) {
      precondition(team, gradient_change, T(1), v.scratch);
      const T scale = curvature / dot(team, dim, gradient_change, v.scratch);
      if (is_finite(scale) && scale > 0) s.scale = scale;
      v.pairs.keep(team, s.ring, curvature);
    }
    s.min_decrease = accepted && !convex ? 4 * predicted : 0;  // Still falling steeply: lengthen the step.
    s.bad_trial = !accepted && curvature < predicted;
    if (accepted) {
      accept(team, v, s, loss, gradient);
    } else {  // Backtrack to the minimum of the parabola through what is known.
      const T fraction = change > 0 ? predicted / (2 * (change + predicted)) : T(0.5);
      s.max_decrease = s.last_decrease * greater(fraction, T(0.1));
    }
    return overshot ? T(INFINITY) : curvature > 0 ? predicted * (predicted / curvature) : predicted;
  }

  // to = scale * preconditioner * from.
  template <class Team>
  TX_INLINE void precondition(const Team& team, const T* from, T scale, T* __restrict__ to) const {
    const int dim = box.dim;
    if (!preconditioner) return team.each(dim, [&](int i) { to[i] = scale * from[i]; });
    multiply_symmetric(team, dim, scale, preconditioner, from, to);
  }

  // The quasi-Newton step over the coordinates that no bound holds. Returns its predicted decrease.
  template <class Team>
  TX_INLINE T find_direction(const Team& team, const View& v, const Scalars& s) const {
    const int dim = box.dim;
    T *q = v.scratch, *r = v.direction;
    team.each(dim, [&](int i) { q[i] = box.is_held(i, v.best[i], v.gradient[i]) ? 0 : v.gradient[i]; });
    v.pairs.solve(team, s.ring, q, r, [&]() __attribute__((always_inline)) {
      if (!s.uses_diagonal) return precondition(team, q, s.scale, r);
      v.pairs.estimate_diagonal(team, s.ring, v.gradient, possible_decrease(s), r);
      team.each(dim, [&](int i) { r[i] *= q[i]; });
    });
    if (box.bounds) team.each(dim, [&](int i) { r[i] = box.is_held(i, v.best[i], v.gradient[i]) ? 0 : r[i]; });
    return dot(team, dim, v.gradient, r);
  }

  // Writes the next latent to try, or says why to stop.
  template <class Team>
  TX_INLINE Status propose(const Team& team, const View& v, Scalars& s) const {
    if (non_negative && s.value <= rounding_floor(s)) return Status::kConverged;
    const T threshold = stop_threshold(s);
    for (s.trial = kStep;;) {
      const T full = find_direction(team, v, s);
      const bool downhill = full > 0 && is_finite(full);
      if (s.trial == kConfirmation) {
        if (!downhill || full <= 3 * threshold) return probe(team, v, s);
        return take_step(team, v, s, full, lesser(full, possible_decrease(s) / 10));
      }
      // Rounding can spoil the pairs; the initial inverse Hessian alone always points downhill.
      if (!downhill && s.ring.count) {
        s.ring.count = 0;
        continue;
      }
      // One short step may only show a poor model, so the step before it must have been fairly short too. Nothing asks
      // the gradient to vanish: on a kink it does not, and rejected steps shorten the next one instead.
      const T decrease = lesser(greater(full, s.min_decrease), s.max_decrease);
      const bool is_short =
          (full <= threshold || decrease <= threshold / 10) && s.min_decrease == 0 && s.last_decrease <= 4 * threshold;
      if (downhill && !is_short) return take_step(team, v, s, full, decrease);
      s.stalled = !is_finite(full) || (s.bad_trial && full > reducible(s) / 100 &&
                                       reducible(s) > 100 * noise(s) + precision * s.first_value);
      if (s.value >= s.confirmed_value - threshold) return probe(team, v, s);
      s.trial = kConfirmation, s.uses_diagonal = !s.uses_diagonal, s.confirmed_value = s.value;
    }
  }

  template <class Team>
  TX_INLINE Status take_step(const Team& team, const View& v, Scalars& s, T full, T decrease) const {
    if (s.evaluations >= max_evaluations) return Status::kOutOfSteps;
    T length = decrease / full;
    // A first step that is lost in the latent's rounding would show nothing.
    if (s.ring.count == 0 && s.last_decrease == T(INFINITY)) {
      const T relative = team.sum(box.dim, [&](int i) { return magnitude(v.direction[i] / v.best[i]); });
      length = greater(length, 256 * kEpsilon<T> / relative);
    }
    team.each(box.dim, [&](int i) { v.trial[i] = box.confine(i, v.best[i] - length * v.direction[i]); });
    s.last_decrease = length * full;
    return Status::kRunning;
  }

  // A coordinate that has never had a gradient is ignored by the decoder, or is rounded, detached or on a plateau. One
  // long step tells which.
  template <class Team>
  TX_INLINE Status probe(const Team& team, const View& v, Scalars& s) const {
    const T moved = team.sum(box.dim, [&](int i) {
      const T t = v.best[i], stride = v.gradient_sum[i] == 0 ? 1 + magnitude(t) : 0;
      const T up = box.confine(i, t + stride), down = box.confine(i, t - stride);
      v.trial[i] = up - t >= t - down ? up : down;
      return magnitude(v.trial[i] - t);
    });
    if (moved == 0 || s.stalled) return final_status(s);
    s.trial = kProbe;
    return s.evaluations < max_evaluations ? Status::kRunning : Status::kOutOfSteps;
  }

  // Whether the probe changed the loss, although the coordinates that it moved have no gradient there either.
  template <class Team>
  TX_INLINE bool is_discontinuous(const Team& team, const View& v, const Scalars& s, const Prior<T>& prior, T loss,
                                  const T* gradient) const {
    const T slope = team.sum(box.dim, [&](int i) { return v.gradient_sum[i] == 0 ? magnitude(gradient[i]) : T(0); });
    return !(slope > 0) && !(magnitude(loss + prior.value(team, box.dim, v.best) - s.value) <= noise(s));
  }

  static TX_INLINE Status final_status(const Scalars& s) { return s.stalled ? Status::kStalled : Status::kConverged; }
};

}  // namespace tx
