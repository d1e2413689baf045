// Advancing a descent's jobs, as work for cuda/rounds.cuh.
#pragma once

#include "cuda/rounds.cuh"

namespace tx::cuda {

template <class Solver>
struct Searching {
  const Descent<float, Solver>& descent;
  const Rounds& rounds;
  int until;
  bool shared_state;  // Whether a job's state is copied to its slot while it is in flight.

  __device__ __forceinline__ Rounds::Job take(const WarpTeam& team, Slot& slot, int job) const {
    if (!goes_on(descent.progress(descent.state_of(job)), until)) return {nullptr, 0};
    move_state(team, descent.state_of(job), state_of(slot, job));
    return {descent.trial(state_of(slot, job)), job / descent.starts};
  }

  __device__ __forceinline__ const float* next(const WarpTeam& team, Slot& slot, RowLoss<float> loss,
                                               float* gradient) const {
    float* const state = state_of(slot, slot.item);
    if (goes_on(descent.advance(team, slot.row, state, {loss.value, loss.sensitivity}, gradient), until)) {
      return descent.trial(state);
    }
    move_state(team, state, descent.state_of(slot.item));
    return nullptr;
  }

 private:
  __device__ __forceinline__ float* state_of(Slot& slot, int job) const {
    return shared_state ? rounds.extra(slot) : descent.state_of(job);
  }

  __device__ __forceinline__ void move_state(const WarpTeam& team, const float* from, float* to) const {
    if (shared_state) team.each(descent.state_size(), [&](int i) { to[i] = from[i]; });
  }
};

}  // namespace tx::cuda
