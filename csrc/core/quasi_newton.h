// The default solver: preconditioned, projected L-BFGS with one evaluation per step.
//
// A step's length is measured by the decrease that the gradient predicts for it. That has the units of the objective,
// so nothing here depends on the scale of the latents. The twin of this file is in thesis_ext/projection/reference.py.
//
// The preconditioner is shared by all rows and may be wrong for one, so a stop must pass two checks by the row itself:
// a challenge from its own diagonal scaling, which takes over if it finds a decrease and is then challenged in turn,
// and a probe of any coordinates that have never had a gradient.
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
  const T*
      preconditioner;  // The first guess at the inverse Hessian: [dim, dim] and symmetric; or null for the identity.

  enum Trial : uint8_t { kStart, kStep, kChallenge, kProbe };

  struct Scalars {
    T value, sensitivity;  // At the best latent.
    T first_value;
    T scale;        // Multiplies the preconditioner, to match the curvature last seen.
    T least, most;  // Limits on the next step's predicted decrease.
    T last_decrease;
    T challenged_value;  // At the last challenge.
    typename CurvaturePairs<T>::Ring ring;
    int32_t evaluations;
    Trial trial;       // What the latent being evaluated is for.
    bool own_scaling;  // The row's own diagonal has replaced the preconditioner.
    bool misled;       // The last step gave NaN, or rose where both its gradients said that it would fall.
    bool stalled;      // The stop being checked is not at a minimum.
  };

  TX_INLINE int state_size() const {
    return kVectors * box.dim + CurvaturePairs<T>::size(box.dim) + int(sizeof(Scalars) / sizeof(T));
  }

  TX_INLINE const T* answer(const T* state) const { return state + box.dim; }

  template <class Team>
  TX_INLINE void begin(const Team& team, T* state, const T* start) const {
    const View v = view(state);
    team.each(box.dim, [&](int i) { v.trial[i] = v.best[i] = box.confine(i, start[i]), v.activity[i] = 0; });
    team.publish(v.scalars, Scalars{0, 0, -T(INFINITY), 1, 0, 0, 0, 0, {0, 0}, 0, kStart, false, false, false});
  }

  template <class Team>
  TX_INLINE Outcome<T> advance(const Team& team, T* state, const Prior<T>& prior, Evaluation<T> loss,
                               T* gradient) const {
    const View v = view(state);
    Scalars s = read_scalars<Scalars>(v.scalars);
    ++s.evaluations;
    if (s.trial == kProbe) s.stalled = s.stalled || hides_slope(team, v, s, prior, loss.value, gradient);
    team.each(box.dim, [&](int i) { v.activity[i] += magnitude(gradient[i]); });
    loss.value += prior.value(team, box.dim, v.trial);
    prior.add_gradient(team, box.dim, v.trial, gradient);
    const bool finite = is_finite(loss.value + team.sum(box.dim, [&](int i) { return gradient[i] * 0; }));
    if (s.trial == kStart && !finite) return {Status::kNotFinite, loss.value};

    bool goes_on = true;
    if (s.trial == kStart || s.trial == kProbe) {
      goes_on = s.trial == kStart || (finite && !s.stalled && loss.value < s.value - noise(s));
      if (goes_on) restart(team, v, s, loss, gradient);
    } else {
      const T gain = finite ? judge(team, v, s, loss, gradient) : back_off(s);
      if (s.trial == kChallenge) goes_on = gain > 2 * enough(s);
    }
    const Status status = goes_on ? propose(team, v, s) : s.trial == kProbe ? verdict(s) : probe(team, v, s);
    team.publish(v.scalars, s);
    return {status, s.value};
  }

  // Goes on from the answer unless it has converged and its value was `objective`.
  template <class Team>
  TX_INLINE Status recheck(const Team& team, T* state, Status status, T objective) const {
    const View v = view(state);
    Scalars s = read_scalars<Scalars>(v.scalars);
    if (status == Status::kConverged && magnitude(objective - s.value) <= enough(s) / 4) return status;
    if (s.evaluations >= max_evaluations) return Status::kOutOfSteps;
    team.each(box.dim, [&](int i) { v.trial[i] = v.best[i]; });
    s.trial = kStart, s.own_scaling = false;
    if (!(magnitude(objective - s.value) <= size(s) / 100)) s.ring.count = 0, s.scale = 1;  // It was another function.
    team.publish(v.scalars, s);
    return Status::kRunning;
  }

 private:
  static constexpr int kVectors = 6;

  struct View {
    T *trial, *best, *gradient, *direction, *scratch;  // [dim]; `gradient` is that at `best`.
    T* activity;                                       // [dim]: the sum of the loss's absolute gradients so far.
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
  TX_INLINE T size(const Scalars& s) const { return lesser(magnitude(s.value), s.sensitivity); }

  // How far the value may yet fall.
  TX_INLINE T room(const Scalars& s) const {
    const T bound = non_negative || s.sensitivity == 0 ? magnitude(s.value) : s.sensitivity;
    return bound > 0 ? bound : T(1);
  }

  // The value of residuals that are all rounding.
  TX_INLINE T floor(const Scalars& s) const {
    const T rounding = 2 * precision * s.sensitivity;
    return rounding * (rounding / room(s));
  }

  // A step whose predicted decrease is below this gains, at half that, less than the tolerance.
  //
  // Directions of low curvature hide a decrease in proportion to the signal, and to how far the value has fallen. So
  // the tolerance tightens where the value is a small part of either.
  TX_INLINE T enough(const Scalars& s) const {
    const T misfit = size(s) / (close_fit * s.sensitivity), left = non_negative ? 30 * s.value / s.first_value : T(1);
    const T tight = tolerance * lesser(lesser(T(1), misfit * misfit), left);
    return 2 * (greater(tight, lesser(tolerance, T(1e-6))) * size(s) + floor(s));
  }

  template <class Team>
  TX_INLINE void accept(const Team& team, const View& v, Scalars& s, Evaluation<T> loss, const T* gradient) const {
    team.each(box.dim, [&](int i) { v.best[i] = v.trial[i], v.gradient[i] = gradient[i]; });
    s.value = loss.value, s.sensitivity = loss.sensitivity;
    // A longer step would predict a value below zero. Without a preconditioner that knows the loss's curvature, long
    // steps leap to worse minima.
    s.most = (!non_negative ? T(0.1) : preconditioner ? 2 : T(0.4)) * room(s);
  }

  template <class Team>
  TX_INLINE void restart(const Team& team, const View& v, Scalars& s, Evaluation<T> loss, const T* gradient) const {
    accept(team, v, s, loss, gradient);
    s.first_value = greater(s.first_value, s.value);
    s.least = 0, s.last_decrease = s.challenged_value = T(INFINITY), s.misled = false;
  }

  TX_INLINE T back_off(Scalars& s) const {
    s.least = 0, s.most = s.last_decrease / 4, s.misled = true;
    return T(INFINITY);
  }

  // Accepts or rejects the trial, and learns from it either way: a rejected step across a ReLU's kink shows the kink.
  // Returns the predicted decrease of the best step along the same line, or infinity if the trial does not tell.
  template <class Team>
  TX_INLINE T judge(const Team& team, const View& v, Scalars& s, Evaluation<T> loss, const T* gradient) const {
    const int dim = box.dim;
    T *step = v.pairs.step(s.ring.next), *turn = v.pairs.gradient_change(s.ring.next);
    team.each(dim, [&](int i) {
      step[i] = v.trial[i] - v.best[i];
      turn[i] = box.is_held(i, v.best[i], v.gradient[i]) ? 0 : gradient[i] - v.gradient[i];
    });
    const T predicted = greater(-dot(team, dim, v.gradient, step), T(0)), curvature = dot(team, dim, step, turn);
    // Gradients still resolve a change that rounding hides in the values.
    const T change = magnitude(loss.value - s.value) > noise(s) ? loss.value - s.value : curvature / 2 - predicted;
    const bool accepted = change < T(-1e-4) * predicted && loss.value <= s.first_value;
    const bool convex = curvature > T(0.05) * predicted;

    // A step that overshot by far says little about the curvature here.
    const bool overshot = change >= greater(4 * predicted, T(0.03) * size(s));
    if (convex && !overshot && is_finite(1 / curvature)) {
      precondition(team, turn, T(1), v.scratch);
      const T scale = curvature / dot(team, dim, turn, v.scratch);
      if (is_finite(scale) && scale > 0) s.scale = scale;
      v.pairs.keep(team, s.ring, curvature);
    }
    s.least = accepted && !convex ? 4 * predicted : 0;  // Still falling steeply: lengthen the stride.
    s.misled = !accepted && curvature < predicted;
    if (accepted) {
      accept(team, v, s, loss, gradient);
    } else {  // Back off to the minimum of the parabola through what is known.
      const T fraction = change > 0 ? predicted / (2 * (change + predicted)) : T(0.5);
      s.most = s.last_decrease * greater(fraction, T(0.1));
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
      if (!s.own_scaling) return precondition(team, q, s.scale, r);
      v.pairs.guess_diagonal(team, s.ring, v.gradient, room(s), r);
      team.each(dim, [&](int i) { r[i] *= q[i]; });
    });
    if (box.bounds) team.each(dim, [&](int i) { r[i] = box.is_held(i, v.best[i], v.gradient[i]) ? 0 : r[i]; });
    return dot(team, dim, v.gradient, r);
  }

  // Writes the next latent to try, or says why to stop.
  template <class Team>
  TX_INLINE Status propose(const Team& team, const View& v, Scalars& s) const {
    if (non_negative && s.value <= floor(s)) return Status::kConverged;
    const T small = enough(s);
    for (s.trial = kStep;;) {
      const T full = find_direction(team, v, s);
      const bool downhill = full > 0 && is_finite(full);
      if (s.trial == kChallenge) {
        if (!downhill || full <= 3 * small) return probe(team, v, s);
        return take_step(team, v, s, full, lesser(full, room(s) / 10));
      }
      if (!downhill && s.ring.count) {  // Rounding can spoil the pairs; the first guess alone always points downhill.
        s.ring.count = 0;
        continue;
      }
      // One short step may only show a poor model, so the step before it must have been fairly short too. Nothing asks
      // the gradient to vanish: on a kink it does not, and rejected steps shorten the next one instead.
      const T decrease = lesser(greater(full, s.least), s.most);
      const bool is_short = (full <= small || decrease <= small / 10) && s.least == 0 && s.last_decrease <= 4 * small;
      if (downhill && !is_short) return take_step(team, v, s, full, decrease);
      s.stalled = !is_finite(full) ||
                  (s.misled && full > size(s) / 100 && size(s) > 100 * noise(s) + precision * s.first_value);
      if (s.value >= s.challenged_value - small) return probe(team, v, s);
      s.trial = kChallenge, s.own_scaling = !s.own_scaling, s.challenged_value = s.value;
    }
  }

  template <class Team>
  TX_INLINE Status take_step(const Team& team, const View& v, Scalars& s, T full, T decrease) const {
    if (s.evaluations >= max_evaluations) return Status::kOutOfSteps;
    T length = decrease / full;
    if (s.ring.count == 0 &&
        s.last_decrease == T(INFINITY)) {  // A first step within the latent's rounding shows nothing.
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
      const T t = v.best[i], stride = v.activity[i] == 0 ? 1 + magnitude(t) : 0;
      const T up = box.confine(i, t + stride), down = box.confine(i, t - stride);
      v.trial[i] = up - t >= t - down ? up : down;
      return magnitude(v.trial[i] - t);
    });
    if (moved == 0 || s.stalled) return verdict(s);
    s.trial = kProbe;
    return s.evaluations < max_evaluations ? Status::kRunning : Status::kOutOfSteps;
  }

  // Whether the probe changed the loss, although the coordinates that it moved have no gradient there either.
  template <class Team>
  TX_INLINE bool hides_slope(const Team& team, const View& v, const Scalars& s, const Prior<T>& prior, T loss,
                             const T* gradient) const {
    const T slope = team.sum(box.dim, [&](int i) { return v.activity[i] == 0 ? magnitude(gradient[i]) : T(0); });
    return !(slope > 0) && !(magnitude(loss + prior.value(team, box.dim, v.best) - s.value) <= noise(s));
  }

  static TX_INLINE Status verdict(const Scalars& s) { return s.stalled ? Status::kStalled : Status::kConverged; }
};

}  // namespace tx
