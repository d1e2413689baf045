// A whole solve in one launch, as a list of steps that each block takes its own rows through. Blocks never wait for one
// another, and no step needs the host: each row's RowState says which steps apply to it. solve.cu writes the list.
#pragma once

#include "cuda/decode.cuh"
#include "cuda/default_prior.cuh"
#include "cuda/search.cuh"

namespace tx::cuda {

struct RowState {
  int observed;  // How many of its cells are.
  float excess;  // These two are as in `choose_strengths`.
  float limit;
  bool rechecked, needs_prior, adopted;
};

struct Step {
  enum Kind : uint8_t {
    // These evaluate the program.
    kSearch,   // Until `number` evaluations.
    kMeasure,  // The answer, in float32.
    kAverage,  // Adds typical latent `number`'s share to the mean prediction.
    kSpread,   // Adds its share to the row's `excess`.
    // These do not. The first three are the phases of core/descent.h.
    kBegin,
    kKeepBest,
    kRecheck,
    kReport,           // Sets failed rows to NaN, and marks those that need a prior. A block with none then ends.
    kChooseStrengths,  // Chooses the default prior.
    kChooseAnswer,     // Between the answers without it and with it.
  };
  enum Rows : uint8_t { kAll, kRechecked, kAdopted };

  Kind kind;
  Rows rows;
  bool regularised;  // Whether it belongs to the second descent, which is under the default prior.
  bool fp16;
  int number;
  float* points;  // Where its predictions go, or null.
};

template <class Solver>
struct Script {
  static constexpr int kMaxSteps = 24 + 2 * DefaultPrior::kMaxSamples;

  struct Pass {
    PhaseParams<float, Solver> phases;
    Descent<float, Solver> approximate;  // The same descent, whose solver knows the precision of fp16.
    Fits fits;
  };

  Rounds rounds;
  Context context;
  Observations observed;
  Observations about_means;  // Its targets are each row's mean prediction, and NaN where the row's own are.
  DefaultPrior prior;
  Known known;
  Pass passes[2];
  RowState* row_states;  // [rows]
  int group;             // How many consecutive jobs go to one block. Steps on whole rows need all their starts.
  int row_team;          // The width of the teams that go over a row's cells.
  bool shared_state;
  int count;
  Step steps[kMaxSteps];
};

template <class Solver>
struct StepRunner {
  const Script<Solver>& s;
  const Step& step;

  // A barrier follows all that it writes. Returns whether the block has any more to do.
  __device__ __forceinline__ bool run() const {
    const Descent<float, Solver>& descent = pass().phases.descent;
    const bool by_jobs = step.kind == Step::kSearch || step.kind == Step::kBegin;
    const Assignment assigned =
        by_jobs ? Assignment{descent.rows * descent.starts, s.group} : Assignment{descent.rows, 1};
    if (step.kind < Step::kBegin) {
      const float share = step.kind == Step::kAverage ? 1.0f / float(s.prior.sample_count) : 0.0f;
      const Observations& observed = step.kind == Step::kSpread ? s.about_means : s.observed;
      s.rounds.run(assigned, {s.context, observed, step.points, share, step.kind == Step::kSearch, step.fp16}, *this);
      return true;
    }
    const WarpTeam team(step.kind == Step::kReport ? s.row_team : s.rounds.team_width);
    bool needs_prior = false;
    for (int n = team.first_row(), item; (item = assigned.item(n)) >= 0; n += team.count()) {
      if (applies_to(by_jobs ? item / descent.starts : item)) needs_prior |= run_item(team, item);
    }
    return __syncthreads_or(needs_prior || step.kind != Step::kReport);
  }

  // These two are for `Rounds::run`.
  __device__ __forceinline__ Rounds::Job take(const WarpTeam& team, Slot& slot, int item) const {
    if (step.kind == Step::kSearch) return searching().take(team, slot, item);
    if (!applies_to(item)) return {nullptr, 0};
    return {step.kind == Step::kMeasure ? latent(pass(), item) : s.prior.samples + step.number * dim(), item};
  }

  __device__ __forceinline__ const float* next(const WarpTeam& team, Slot& slot, RowLoss<float> loss,
                                               float* gradient) const {
    if (step.kind == Step::kSearch) return searching().next(team, slot, loss, gradient);
    if (step.kind == Step::kMeasure) pass().fits.write(team, slot, loss, pass().phases.descent.prior, dim());
    if (step.kind == Step::kSpread && team.leads())
      s.row_states[slot.row].excess += loss.value / float(s.prior.sample_count);
    return nullptr;
  }

 private:
  using Pass = typename Script<Solver>::Pass;

  __device__ __forceinline__ const Pass& pass() const { return s.passes[step.regularised]; }
  __device__ __forceinline__ int dim() const { return s.rounds.dim; }
  __device__ __forceinline__ float* latent(const Pass& of, int64_t row) const {
    return of.phases.latents + row * dim();
  }

  __device__ __forceinline__ Searching<Solver> searching() const {
    return {step.fp16 ? pass().approximate : pass().phases.descent, s.rounds, step.number, s.shared_state};
  }

  __device__ __forceinline__ bool applies_to(int row) const {
    if (step.regularised && !s.row_states[row].needs_prior) return false;
    return step.rows == Step::kAll ||
           (step.rows == Step::kRechecked ? s.row_states[row].rechecked : s.row_states[row].adopted);
  }

  __device__ __forceinline__ bool run_phase(Phase phase, const WarpTeam& team, int64_t item) const {
    PhaseParams<float, Solver> params = pass().phases;
    params.phase = phase;
    return params.run(team, item);
  }

  // Returns whether the row has just been found to need the default prior.
  __device__ __forceinline__ bool run_item(const WarpTeam& team, int item) const {
    if (step.kind == Step::kBegin) begin(team, item);
    if (step.kind == Step::kKeepBest && !is_known(item)) run_phase(Phase::kKeepBest, team, item);
    if (step.kind == Step::kRecheck) recheck(team, item);
    if (step.kind == Step::kChooseAnswer) choose(team, item);
    if (step.kind == Step::kChooseStrengths) {
      RowState& state = s.row_states[item];
      const float misfit = s.passes[0].fits.objectives[item];
      const float limit = choose_strengths(team, s.prior, item, dim(), state.observed, misfit, state.excess);
      if (team.leads()) state.limit = limit;
    }
    return step.kind == Step::kReport && report(team, item);
  }

  __device__ __forceinline__ bool is_known(int64_t row) const {
    const Status* const statuses = step.regularised ? nullptr : s.known.known_statuses;
    return statuses && statuses[row] != Status::kNotFinite && statuses[row] != Status::kInvalidInput;
  }

  __device__ __forceinline__ void begin(const WarpTeam& team, int job) const {
    const PhaseParams<float, Solver>& to = pass().phases;
    const int64_t row = job / to.descent.starts;
    if (!is_known(row)) return void(run_phase(Phase::kBegin, team, job));
    team.publish(to.descent.state_of(job), Progress<float>{Status::kNotFinite, 0, 0});  // As a job that has lost.
    if (job % to.descent.starts) return;
    team.each(dim(), [&](int i) { latent(pass(), row)[i] = s.known.known_latents[row * dim() + i]; });
    if (team.leads())
      to.evaluations[row] = s.known.known_evaluations[row], to.statuses[row] = s.known.known_statuses[row];
  }

  // A row that was not finite in fp16 begins again, so only float32 can fail it.
  __device__ __forceinline__ void recheck(const WarpTeam& team, int64_t row) const {
    const int starts = pass().phases.descent.starts;
    const bool failed = pass().phases.statuses[row] == Status::kNotFinite;
    for (int start = 0; failed && start < starts; ++start) run_phase(Phase::kBegin, team, row * starts + start);
    const bool rechecked = failed || run_phase(Phase::kRecheck, team, row);
    if (team.leads()) s.row_states[row].rechecked = rechecked;
  }

  __device__ __forceinline__ bool report(const WarpTeam& team, int64_t row) const {
    const int cells = s.observed.cells;
    const float *targets = s.observed.targets + row * cells, *weights = s.observed.weights_of(row);
    int own_observed = 0, own_invalid = 0;
    team.each(cells, [&](int j) {
      const float target = targets[j], weight = weights ? weights[j] : 1.0f;
      own_observed += target == target && weight > 0;
      own_invalid += fabsf(target) == INFINITY || (target == target && !(weight >= 0 && weight < INFINITY));
    });
    const bool not_finite = pass().phases.statuses[row] == Status::kNotFinite;
    team.sync();
    const int observed = team.total_of(own_observed);
    const bool invalid = team.total_of(own_invalid) > 0 || observed == 0;
    if (invalid || not_finite) {
      team.each(step.points ? cells : 0, [&](int j) { step.points[row * cells + j] = NAN; });
      team.each(dim(), [&](int i) { latent(pass(), row)[i] = NAN; });
      if (team.leads()) pass().fits.distances[row] = pass().fits.objectives[row] = NAN;
      if (team.leads() && invalid) pass().phases.statuses[row] = Status::kInvalidInput;
    }
    if (!s.prior.chosen) return false;
    team.each(dim(), [&](int i) { s.prior.chosen[row * dim() + i] = 0; });
    const bool needs_prior = is_underdetermined(team, s.prior, row, dim(), latent(pass(), row), observed);
    if (team.leads()) s.row_states[row] = {observed, 0, 0, false, needs_prior, false};
    float* const means = const_cast<float*>(s.about_means.targets) + row * cells;
    team.each(needs_prior ? cells : 0, [&](int j) { means[j] = targets[j] == targets[j] ? 0.0f : NAN; });
    return needs_prior;
  }

  __device__ __forceinline__ void choose(const WarpTeam& team, int64_t row) const {
    const Pass &free = s.passes[0], &regularised = s.passes[1];
    const float* const answer = latent(regularised, row);
    const float misfit =
        regularised.fits.objectives[row] - regularised.phases.descent.prior.of_row(row).value(team, dim(), answer);
    const bool adopted = misfit <= s.row_states[row].limit && is_plausible(team, s.prior, row, dim(), answer);
    team.each(dim(), [&](int i) {
      if (adopted) latent(free, row)[i] = answer[i];
      if (!adopted) s.prior.chosen[row * dim() + i] = 0;
    });
    if (!team.leads()) return;
    s.row_states[row].adopted = adopted;
    free.phases.evaluations[row] += regularised.phases.evaluations[row];
    if (!adopted) return;
    free.phases.statuses[row] = regularised.phases.statuses[row];
    free.fits.distances[row] = regularised.fits.distances[row],
    free.fits.objectives[row] = regularised.fits.objectives[row];
  }
};

}  // namespace tx::cuda
