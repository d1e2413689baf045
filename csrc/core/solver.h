// What the projection's solvers share.
//
// A solver is a state machine over one start of one point. It minimises (|x - f(t)|^2 + prior |t|^2) / 2, and sees the
// decoder f only through values and gradients:
//
//   solver.begin(team, state, start, |x|^2 / 2);
//   do evaluate |x - f(t)|^2 / 2 and its gradient at t = state[0 .. dim)
//   while (solver.advance(team, state, value, gradient).status == Status::kRunning);
//
// The answer is then in state[0 .. dim). `state` holds solver.state_size() numbers; `advance` overwrites `gradient`.
// A team is the threads that share this work, all making the same calls: one on the CPU, part of a warp on a GPU.
#pragma once

#include "core/math.h"

namespace tx {

// The values from 0 up are those of `Status` in thesis_ext/projection/result.py.
enum class Status : int32_t { kRunning = -1, kConverged, kOutOfSteps, kInvalidInput, kNotFinite };

template <class T>
struct Outcome {
  Status status;
  int32_t evaluations;
  T value;  // At the answer, once the solver has stopped.
};

template <class T>
constexpr T kEpsilon = sizeof(T) == 4 ? T(1.1920929e-7) : T(2.220446049250313e-16);

struct SoloTeam {
  // Calls body(i) for i in [0, count). A given i always falls to the same member.
  template <class Body>
  TX_INLINE void each(int count, Body body) const {
    for (int i = 0; i < count; ++i) body(i);
  }

  // Gives every member the sum of term(i), which is called as `each` would call it.
  template <class Term>
  TX_INLINE auto sum(int count, Term term) const {
    decltype(term(0)) total = 0;
    for (int i = 0; i < count; ++i) total += term(i);
    return total;
  }

  // Writes a value that all members hold, after all have read the old one and before any reads the new one.
  template <class T>
  TX_INLINE void publish(void* to, const T& value) const {
    __builtin_memcpy(to, &value, sizeof value);
  }

  // Makes each member's writes visible to the others.
  TX_INLINE void sync() const {}
};

template <class Scalars, class T>
TX_INLINE Scalars read_scalars(const T* from) {
  // Whole words first: nvcc would make a memcpy straight from `from` of byte loads.
  T words[sizeof(Scalars) / sizeof(T)];
  static_assert(sizeof words == sizeof(Scalars));
  for (unsigned i = 0; i < sizeof(Scalars) / sizeof(T); ++i) words[i] = from[i];
  Scalars scalars;
  __builtin_memcpy(&scalars, words, sizeof scalars);
  return scalars;
}

// The latent space and its regularisers.
template <class T>
struct Latent {
  int dim;
  T prior;
  const T* bounds;  // [2, dim]: the lower bounds, then the upper ones; or null.

  TX_INLINE T confine(int i, T t) const { return bounds ? clamp(t, bounds[i], bounds[dim + i]) : t; }

  // Whether descent would push coordinate i through a bound that it rests on.
  TX_INLINE bool is_held(int i, T t, T gradient) const {
    return bounds && ((t <= bounds[i] && gradient >= 0) || (t >= bounds[dim + i] && gradient <= 0));
  }

  // Adds the prior's term to `gradient`, and returns `value` with it.
  template <class Team>
  TX_INLINE T add_prior(const Team& team, const T* t, T value, T* gradient) const {
    if (prior == 0) return value;
    team.each(dim, [&](int i) { gradient[i] += prior * t[i]; });
    return value + prior / 2 * team.sum(dim, [&](int i) { return t[i] * t[i]; });
  }
};

}  // namespace tx
