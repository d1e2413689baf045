#include "cpu/mlp.h"

namespace tx::cpu {
namespace {

// One thread, with sums that use its vector lanes once they are long enough to gain from it.
struct VectorTeam : SoloTeam {
  template <class Term>
  TX_INLINE float sum(int count, Term term) const {
    if (count < 8) return SoloTeam::sum(count, term);
    float lanes[8] = {};
    int i = 0;
    for (; i + 8 <= count; i += 8) {
#pragma omp simd
      for (int lane = 0; lane < 8; ++lane) lanes[lane] += term(i + lane);
    }
    float total = ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) + ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
    for (; i < count; ++i) total += term(i);
    return total;
  }
};

// Keeps a tile of jobs in flight. A job that stops gives its slot to the next, so no job waits for a harder one.
template <class Solver>
class TileSolver {
 public:
  TileSolver(const SolveParams<Solver>& params, int capacity, Arena& arena)
      : p_(params),
        capacity_(capacity),
        outputs_(params.mlp.layers[params.mlp.depth - 1].outputs),
        tile_(params.mlp, params.mlp.depth, capacity, true, arena),
        slots_(arena.take<Slot>(capacity)) {
    for (int r = 0; r < capacity; ++r) {
      const Slot slot{arena.take(p_.solver.state_size()), arena.take(padded(outputs_)), 0, 0};
      if (slots_) slots_[r] = slot;
    }
  }

  void run(Jobs jobs) {
    for (int live = 0, round = 1; (live = refill(live, jobs)) > 0; round = (round + 1) % 8) {
      if (round == 0 && jobs.are_cancelled()) return;
      evaluate(live);
      live = advance_any(live);
    }
  }

 private:
  struct Slot {
    float *state, *target;
    int64_t job;
    float value;
  };

  int refill(int live, Jobs jobs) {
    if (live == capacity_) return live;
    const int64_t first = jobs.take(capacity_ - live);
    const int64_t last = lesser(first + capacity_ - live, p_.rows * p_.starts_per_row);
    for (int64_t job = first; job < last; ++job, ++live) {
      Slot& slot = slots_[live];
      slot.job = job;
      pad_target(slot.target, p_.targets + job / p_.starts_per_row * outputs_, outputs_);
      fill(tile_.output(0), 0.0f, padded(outputs_));
      const float size = subtract_target(tile_.output(0), slot.target, outputs_) / 2;
      p_.solver.begin(VectorTeam{}, slot.state, p_.starts + job * p_.solver.latent.dim, size);
    }
    return live;
  }

  void evaluate(int live) {
    for (int r = 0; r < live; ++r) copy(tile_.input(r), slots_[r].state, p_.solver.latent.dim);
    tile_.forward(live);
    for (int r = 0; r < live; ++r) slots_[r].value = subtract_target(tile_.output(r), slots_[r].target, outputs_) / 2;
    tile_.backward(live);
  }

  // With few coordinates the solver's loops cost more than their bodies, so the compiler is told their length.
  int advance_any(int live) {
    switch (p_.solver.latent.dim) {
      case 1:
        return advance<1>(live);
      case 2:
        return advance<2>(live);
      case 3:
        return advance<3>(live);
      default:
        return advance<0>(live);
    }
  }

  // Steps every job, moves the slots of those still running to the front, and returns their number.
  template <int kDim>
  int advance(int live) {
    Solver solver = p_.solver;
    if (kDim) solver.latent.dim = kDim;
    int running = 0;
    for (int r = 0; r < live; ++r) {
      const Slot slot = slots_[r];
      const Outcome<float> outcome = solver.advance(VectorTeam{}, slot.state, slot.value, tile_.input(r));
      if (outcome.status == Status::kRunning) {
        slots_[r] = slots_[running];
        slots_[running++] = slot;
      } else {
        copy(p_.latents + slot.job * solver.latent.dim, slot.state, solver.latent.dim);
        p_.results.write(slot.job, outcome);
      }
    }
    return running;
  }

  const SolveParams<Solver>& p_;
  int capacity_, outputs_;
  MlpTile tile_;
  Slot* slots_;
};

}  // namespace

template <>
int64_t solve_adam<kIsa>(const SolveParams<Adam<float>>& params, Launch launch) {
  return launch_workers<TileSolver<Adam<float>>>(params, params.rows * params.starts_per_row, launch);
}

template <>
int64_t solve_quasi_newton<kIsa>(const SolveParams<QuasiNewton<float>>& params, Launch launch) {
  return launch_workers<TileSolver<QuasiNewton<float>>>(params, params.rows * params.starts_per_row, launch);
}

}  // namespace tx::cpu
