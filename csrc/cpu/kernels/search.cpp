#include "cpu/comparison.h"
#include "cpu/workers.h"

namespace tx::cpu {
namespace {

constexpr int kShortestVector = 5;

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

TX_INLINE float dot(const VectorTeam& team, int dim, const float* a, const float* b) {
  if (dim < kShortestVector) return tx::dot(team, dim, a, b);
  Vec total{};
  in_vectors(dim,
             [&](int i, int used) { total = multiply_add(load_first(a + i, used), load_first(b + i, used), total); });
  return sum(total);
}

TX_INLINE void add_multiple(const VectorTeam& team, int dim, float weight, const float* from, float* to) {
  if (dim < kShortestVector) return tx::add_multiple(team, dim, weight, from, to);
  in_vectors(dim, [&](int i, int used) {
    store_first(to + i, multiply_add(splat(weight), load_first(from + i, used), load_first(to + i, used)), used);
  });
}

TX_INLINE void multiply_symmetric(const VectorTeam& team, int dim, float scale, const float* matrix, const float* from,
                                  float* to) {
  if (dim < kShortestVector) return tx::multiply_symmetric(team, dim, scale, matrix, from, to);
  in_vectors(dim, [&](int i, int used) {
    Vec even{}, odd{};
    for (int j = 0; j < dim; ++j) {
      const Vec next = multiply_add(splat(scale * from[j]), load_first(matrix + j * dim + i, used), even);
      even = odd, odd = next;
    }
    store_first(to + i, even + odd, used);
  });
}

// Keeps a tile of jobs in flight. A job that stops gives its slot to the next, so no job waits for a harder one.
template <class Solver>
class TileSearch {
 public:
  TileSearch(const SearchParams<Solver>& params, Share share, Arena& arena)
      : p_(params),
        capacity_(share.capacity),
        tile_(params.program, params.program.count, share, arena),
        compare_(params.observed, params.program.outputs(), arena),
        slots_(arena.take<Slot>(capacity_)) {}

  void run(Jobs jobs) {
    for (int live = 0, round = 1; (live = refill(live, jobs)) > 0; round = (round + 1) % 8) {
      if (round == 0 && jobs.are_cancelled()) return;
      evaluate(live);
      live = advance_any(live);
    }
  }

 private:
  struct Slot {
    float* state;
    int64_t row;
    Evaluation<float> loss;
  };

  int refill(int live, Jobs jobs) {
    const auto& descent = p_.descent;
    const int64_t total = descent.rows * descent.starts;
    for (int64_t last = 0; live < capacity_ && last < total;) {
      const int64_t first = jobs.take(capacity_ - live);
      last = lesser(first + capacity_ - live, total);
      for (int64_t job = first; job < last; ++job) {
        float* state = descent.state_of(job);
        if (goes_on(descent.progress(state), p_.until)) slots_[live++] = {state, job / descent.starts, {}};
      }
    }
    return live;
  }

  void evaluate(int live) {
    for (int r = 0; r < live; ++r) tile_.load(r, p_.descent.trial(slots_[r].state), p_.context.of_row(slots_[r].row));
    tile_.forward(live, true);
    for (int r = 0; r < live; ++r) {
      const RowLoss<float> loss = compare_(slots_[r].row, tile_.output(r));
      slots_[r].loss = {loss.value, loss.sensitivity};
    }
    tile_.backward(live);
  }

  // With few coordinates the solver's loops cost more than their bodies, so the compiler is told their length.
  int advance_any(int live) {
    switch (p_.descent.dim()) {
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

  // Steps every job, moves the slots of those that go on to the front, and returns their number.
  template <int kDim>
  int advance(int live) {
    Descent<float, Solver> descent = p_.descent;
    if (kDim) descent.solver.box.dim = kDim;
    int running = 0;
    for (int r = 0; r < live; ++r) {
      const Slot slot = slots_[r];
      const Progress<float> progress =
          descent.advance(VectorTeam{}, slot.row, slot.state, slot.loss, tile_.gradient(r));
      if (goes_on(progress, p_.until)) slots_[running++] = slot;
    }
    return running;
  }

  const SearchParams<Solver>& p_;
  int capacity_;
  Tile tile_;
  Comparison compare_;
  Slot* slots_;
};

}  // namespace

template <>
int64_t search_adam<kIsa>(const SearchParams<Adam<float>>& params, Launch launch) {
  return launch_workers<TileSearch<Adam<float>>>(params, params.running, launch);
}

template <>
int64_t search_quasi_newton<kIsa>(const SearchParams<QuasiNewton<float>>& params, Launch launch) {
  return launch_workers<TileSearch<QuasiNewton<float>>>(params, params.running, launch);
}

}  // namespace tx::cpu
