// Writing the scripts of cuda/script.cuh for a search alone and for a whole solve, and running them.
#include <stdexcept>

#include "core/arena.h"
#include "cuda/script.cuh"

namespace tx::cuda {
namespace {

constexpr int kMaxSharedState = 1024;  // In floats. Larger states would crowd out rows, and stay in global memory.
constexpr int kNoPause = INT32_MAX;
constexpr int kCacheLine = 128;

template <class Solver>
__global__ void __launch_bounds__(kMaxThreads, 1) solve_kernel(const __grid_constant__ Script<Solver> script) {
  script.rounds.tile.load_weights();
  for (int i = 0; i < script.count && StepRunner<Solver>{script, script.steps[i]}.run(); ++i) {
  }
}

RoundsNeeds search_needs(const Program& program, int state_size) {
  return {program, state_size, solver_team_width(program.inputs()), true};
}

// Runs the script's steps, with `group` consecutive jobs in one block.
template <class Solver>
void run(const char* name, Script<Solver> script, const Program& program, int group, Launch launch) {
  const Descent<float, Solver>& descent = script.passes[0].phases.descent;
  const int state_size = descent.state_size();
  script.shared_state = state_size <= kMaxSharedState &&
                        row_bytes(search_needs(program, state_size)) <= limits(launch.device).shared_bytes;
  const RoundsPlan plan = plan_rounds(search_needs(program, script.shared_state ? state_size : 0),
                                      descent.rows * descent.starts / group, group, launch.device);
  script.rounds = plan.rounds, script.group = group;
  start(name, solve_kernel<Solver>, plan.shape, launch, script);
}

void set_precision(Adam<float>&, float) {}
void set_precision(QuasiNewton<float>& solver, float precision) { solver.precision = precision; }

template <class Solver>
typename Script<Solver>::Pass make_pass(const SolveParams<Solver>& p, const Descent<float, Solver>& descent,
                                        const Answers& to) {
  typename Script<Solver>::Pass pass{{}, descent, {to.distances, to.objectives}};
  set_precision(pass.approximate.solver, p.approximate_precision);
  PhaseParams<float, Solver>& phases = pass.phases;
  phases.descent = descent, phases.first_latents = p.first_latents, phases.objectives = to.objectives;
  phases.latents = to.latents, phases.evaluations = to.evaluations, phases.statuses = to.statuses;
  return pass;
}

// The steps of `_descend` and `_regularise` in thesis_ext/projection/solve.py. Change them together.
template <class Solver>
void write_steps(const SolveParams<Solver>& p, Script<Solver>& script) {
  const bool fp16 = p.program.quantized;
  bool regularised = false;
  const auto add = [&](Step::Kind kind, Step::Rows rows = Step::kAll, float* points = nullptr) -> Step& {
    return script.steps[script.count++] = {kind, rows, regularised, false, 0, points};
  };
  const auto search = [&](int until, bool in_fp16, Step::Rows rows) {
    Step& step = add(Step::kSearch);
    step.number = until, step.fp16 = in_fp16;
    add(Step::kKeepBest, rows);
  };
  const auto descend = [&](float* points) {
    add(Step::kBegin);
    if (p.race) search(p.race, fp16, Step::kAll);
    search(fp16 ? p.most_approximate : kNoPause, fp16, Step::kAll);
    add(Step::kMeasure, Step::kAll, points);
    if (!fp16) return;
    add(Step::kRecheck);
    search(kNoPause, false, Step::kRechecked);
    add(Step::kMeasure, Step::kRechecked, points);
  };
  descend(p.points);
  add(Step::kReport, Step::kAll, p.points);
  if (!p.default_prior.chosen) return;
  regularised = true;
  float* const means = const_cast<float*>(script.about_means.targets);
  for (int k = 0; k < p.default_prior.sample_count; ++k) add(Step::kAverage, Step::kAll, means).number = k;
  for (int k = 0; k < p.default_prior.sample_count; ++k) add(Step::kSpread).number = k;
  add(Step::kChooseStrengths);
  descend(nullptr);
  add(Step::kChooseAnswer);
  if (p.points) add(Step::kMeasure, Step::kAdopted, p.points);
}

}  // namespace

int64_t search_row_bytes(const Program& program) { return row_bytes(search_needs(program, 0)); }

int search_tile_rows(const Program& program, bool fp16, int device) {
  RoundsNeeds needs = search_needs(program, 0);
  needs.fp16 = fp16;
  return most_rows(needs, device);
}

template <class Solver>
int64_t search(const SearchParams<Solver>& params, Launch launch) {
  if (params.running == 0 || !launch.workspace) return 0;
  Script<Solver> script{};
  script.context = params.context, script.observed = params.observed;
  script.passes[0].phases.descent = script.passes[0].approximate = params.descent;
  script.steps[script.count++] = {Step::kSearch, Step::kAll, false, params.program.quantized != nullptr,
                                  params.until,  nullptr};
  run("search", script, params.program, 1, launch);
  return 0;
}

template <class Solver>
int64_t solve(const SolveParams<Solver>& params, Launch launch) {
  const DefaultPrior& prior = params.default_prior;
  if (prior.sample_count > DefaultPrior::kMaxSamples) throw std::invalid_argument("too many typical latents");
  Descent<float, Solver> descent = params.descent;
  const int64_t rows = descent.rows;
  Arena parts(launch.workspace, kCacheLine);
  descent.states = parts.take<float>(rows * descent.starts * descent.state_size());
  Script<Solver> script{};
  script.context = params.context, script.observed = script.about_means = params.observed, script.prior = prior;
  script.row_team = team_width(quads_of(params.observed.cells));
  script.known = params.known;
  script.row_states = parts.take<RowState>(rows);
  script.passes[0] = make_pass(params, descent, params.answers);
  if (prior.chosen) {
    script.about_means.targets = parts.take<float>(rows * params.observed.cells);
    descent.prior = {prior.chosen, prior.centres, descent.dim(), prior.centre_stride};
    script.passes[1] = make_pass(params, descent,
                                 {parts.take<float>(rows * descent.dim()), parts.take<float>(rows),
                                  parts.take<float>(rows), parts.take<int32_t>(rows), parts.take<Status>(rows)});
  }
  if (rows == 0 || !launch.workspace) return parts.bytes();
  write_steps(params, script);

  // A few rows whose starts overflow a tile would leave most of the device idle, so their first search goes by itself.
  const int64_t sites = params.program.ops[params.program.count - 1].sites;
  if (descent.starts > 1 && 2 * rows <= limits(launch.device).multiprocessors &&
      descent.starts * sites > search_tile_rows(params.program, params.program.quantized, launch.device)) {
    constexpr int kStepsByJobs = 2;
    Script<Solver> first = script;
    first.count = kStepsByJobs;
    run("solve", first, params.program, 1, launch);
    script.count -= kStepsByJobs;
    for (int i = 0; i < script.count; ++i) script.steps[i] = script.steps[i + kStepsByJobs];
  }
  run("solve", script, params.program, descent.starts, launch);
  return parts.bytes();
}

template int64_t search(const SearchParams<Adam<float>>&, Launch);
template int64_t search(const SearchParams<QuasiNewton<float>>&, Launch);
template int64_t solve(const SolveParams<Adam<float>>&, Launch);
template int64_t solve(const SolveParams<QuasiNewton<float>>&, Launch);

}  // namespace tx::cuda
