// The solver's states for a batch. Each start of each row is a job, whose state lasts from one kernel to the next. So a
// job can pause while a row's starts are compared, or resume in another precision, and keep its curvature pairs.
#pragma once

#include "core/solver.h"

namespace tx {

// A job's state begins with this, and the solver's follows. thesis_ext/_ops/descent.py reads it too.
template <class T>
struct Progress {
  Status status;
  int32_t evaluations;
  T value;
};

template <class T>
TX_INLINE bool goes_on(const Progress<T>& progress, int until) {
  return progress.status == Status::kRunning && progress.evaluations < until;
}

template <class T, class Solver>
struct Descent {
  Solver solver;
  Prior<T> prior;
  int64_t rows;
  int starts;
  T* states;  // [rows, starts, state_size()]

  static constexpr int kHeader = sizeof(Progress<T>) / sizeof(T);

  TX_INLINE int dim() const { return solver.box.dim; }
  TX_INLINE int state_size() const { return kHeader + solver.state_size(); }
  TX_INLINE T* state_of(int64_t job) const { return states + job * state_size(); }
  static TX_INLINE Progress<T> progress(const T* state) { return read_scalars<Progress<T>>(state); }

  // The latent to evaluate next.
  static TX_INLINE const T* trial(const T* state) { return state + kHeader; }

  // Takes in the evaluation of a running job's trial. `state` may be a copy of the job's.
  template <class Team>
  TX_INLINE Progress<T> advance(const Team& team, int64_t row, T* state, Evaluation<T> loss, T* gradient) const {
    const int32_t evaluations = progress(state).evaluations + 1;
    const Outcome<T> outcome = solver.advance(team, state + kHeader, prior.of_row(row), loss, gradient);
    const Progress<T> now{outcome.status, evaluations, outcome.value};
    team.publish(state, now);
    return now;
  }
};

// `Phase` in thesis_ext/_ops/descent.py has the same members.
enum class Phase : int32_t { kBegin, kStep, kKeepBest, kRecheck, kResume };

// The work on a descent that needs no decoder. Each phase does `count` items, and reads only the arrays under its name.
template <class T, class Solver>
struct PhaseParams {
  Descent<T, Solver> descent;
  Phase phase;
  int64_t count;
  // kBegin, for each job.
  const T* first_latents;  // [rows, starts, dim]
  // kStep, for each listed job: autograd has evaluated its trial.
  const int64_t* jobs;              // [count], distinct.
  const T *values, *sensitivities;  // [count]
  T* gradients;                     // [count, dim], overwritten.
  int until;                        // Jobs pause at this many evaluations.
  // kKeepBest, for each row: ends all its jobs but the best, and reports that one.
  T* latents;            // [rows, dim], NaN if no start was finite.
  int32_t* evaluations;  // [rows], over all its starts.
  Status* statuses;      // [rows]
  // kRecheck, for each row: sets its best job running again unless that knew the objective at its answer.
  const T* objectives;  // [rows]
  // kResume, for each job that has not lost: sets it running from its answer, with what it has learnt of the curvature.

  // Returns whether the item needs attention: a job that does not go on, a row that failed, or one that runs again.
  template <class Team>
  TX_INLINE bool run(const Team& team, int64_t i) const {
    if (phase == Phase::kBegin) return begin(team, i);
    if (phase == Phase::kStep) return step(team, i);
    if (phase == Phase::kResume) return resume(team, i);
    return phase == Phase::kKeepBest ? keep_best(team, i) : recheck(team, i);
  }

 private:
  static constexpr int kHeader = Descent<T, Solver>::kHeader;

  template <class Team>
  TX_INLINE bool begin(const Team& team, int64_t job) const {
    T* state = descent.state_of(job);
    descent.solver.begin(team, state + kHeader, first_latents + job * descent.dim());
    team.publish(state, Progress<T>{Status::kRunning, 0, 0});
    return false;
  }

  template <class Team>
  TX_INLINE bool step(const Team& team, int64_t i) const {
    const int64_t job = jobs[i];
    if (job < 0 || job >= descent.rows * descent.starts) return true;
    T* state = descent.state_of(job);
    if (!goes_on(descent.progress(state), until)) return true;
    const Evaluation<T> loss{values[i], sensitivities[i]};
    return !goes_on(descent.advance(team, job / descent.starts, state, loss, gradients + i * descent.dim()), until);
  }

  // Ties go to the first. A job that is not finite, or has lost before, is chosen only if all are so.
  TX_INLINE T* best_state(int64_t row) const {
    T* best = descent.state_of(row * descent.starts);
    for (int start = 1; start < descent.starts; ++start) {
      T* other = descent.state_of(row * descent.starts + start);
      const Progress<T> a = descent.progress(best), b = descent.progress(other);
      if (b.status != Status::kNotFinite && (a.status == Status::kNotFinite || b.value < a.value)) best = other;
    }
    return best;
  }

  template <class Team>
  TX_INLINE bool keep_best(const Team& team, int64_t row) const {
    const T* best = best_state(row);
    const Status status = descent.progress(best).status;
    int32_t total = 0;
    for (int start = 0; start < descent.starts; ++start) {
      T* state = descent.state_of(row * descent.starts + start);
      const Progress<T> own = descent.progress(state);
      total += own.evaluations;
      if (state != best) team.publish(state, Progress<T>{Status::kNotFinite, own.evaluations, own.value});
    }
    const bool failed = status == Status::kNotFinite;
    const T* answer = descent.solver.answer(best + kHeader);
    team.each(descent.dim(), [&](int i) { latents[row * descent.dim() + i] = failed ? T(NAN) : answer[i]; });
    team.each(1, [&](int) { evaluations[row] = total, statuses[row] = status; });
    return failed;
  }

  template <class Team>
  TX_INLINE bool recheck(const Team& team, int64_t row) const {
    T* state = best_state(row);
    return reopen(team, state, descent.progress(state).status, objectives[row]);
  }

  template <class Team>
  TX_INLINE bool resume(const Team& team, int64_t job) const {
    T* state = descent.state_of(job);
    return reopen(team, state, Status::kOutOfSteps, descent.progress(state).value);
  }

  template <class Team>
  TX_INLINE bool reopen(const Team& team, T* state, Status claimed, T objective) const {
    const Progress<T> before = descent.progress(state);
    if (before.status == Status::kNotFinite) return false;
    const Status status = descent.solver.recheck(team, state + kHeader, claimed, objective);
    team.publish(state, Progress<T>{status, before.evaluations, before.value});
    return status == Status::kRunning || status != before.status;
  }
};

}  // namespace tx
