// What the projection's solvers share.
//
// A solver is a state machine over one start of one row. It minimises loss(t) + prior(t), and sees the decoder only
// through the loss's values and gradients:
//
//   solver.begin(team, state, start);
//   do evaluate the loss and its gradient at t = state[0 .. dim)
//   while (solver.advance(team, state, prior, evaluation, gradient).status == Status::kRunning);
//
// `solver.answer(state)` is then the result. `state` holds solver.state_size() numbers; `advance` overwrites
// `gradient`. A team is the threads that share this work, all making the same calls: one on the CPU, part of a warp on
// a GPU.
#pragma once

#include "core/math.h"

namespace tx {

// The values from 0 up are those of `Status` in thesis_ext/projection/result.py.
enum class Status : int32_t { kRunning = -1, kConverged, kOutOfSteps, kInvalidInput, kNotFinite, kStalled };

template <class T>
struct Evaluation {
  T value;
  // The sum of |slope * prediction| over the cells: relative errors of e in the predictions move the value by at most
  // e times this. A cell that is fitted exactly adds nothing, however large it is.
  T sensitivity;
};

template <class T>
struct Outcome {
  Status status;
  T value;  // The objective at the answer so far.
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

// The latents that a solver may try.
template <class T>
struct Box {
  int dim;
  const T* bounds;  // [2, dim]: the lower bounds, then the upper ones; or null.

  TX_INLINE T confine(int i, T t) const { return bounds ? clamp(t, bounds[i], bounds[dim + i]) : t; }

  // Whether descent would push coordinate i through a bound that it rests on.
  TX_INLINE bool is_held(int i, T t, T gradient) const {
    return bounds && ((t <= bounds[i] && gradient >= 0) || (t >= bounds[dim + i] && gradient <= 0));
  }
};

// The sum of strengths[i] (t[i] - means[i])^2 over the coordinates. Either array may be null, for zeros.
template <class T>
struct Prior {
  const T *strengths, *means;
  int64_t strength_stride, mean_stride;  // From one row to the next; 0 if all rows share one.

  TX_INLINE Prior of_row(int64_t row) const {
    return {strengths ? strengths + row * strength_stride : nullptr, means ? means + row * mean_stride : nullptr, 0, 0};
  }

  template <class Team>
  TX_INLINE T value(const Team& team, int dim, const T* t) const {
    return strengths ? team.sum(dim, [&](int i) { return strengths[i] * offset(i, t) * offset(i, t); }) : T(0);
  }

  template <class Team>
  TX_INLINE void add_gradient(const Team& team, int dim, const T* t, T* gradient) const {
    if (strengths) team.each(dim, [&](int i) { gradient[i] += 2 * strengths[i] * offset(i, t); });
  }

 private:
  TX_INLINE T offset(int i, const T* t) const { return means ? t[i] - means[i] : t[i]; }
};

}  // namespace tx
