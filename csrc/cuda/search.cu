#include "cuda/search.cuh"

namespace tx::cuda {
namespace {

constexpr int kMaxSharedState = 1024;  // In floats. Larger states would crowd out rows, and stay in global memory.

template <class Solver>
__global__ void __launch_bounds__(kMaxThreads, 1)
    search_kernel(const __grid_constant__ SearchParams<Solver> p, const __grid_constant__ Rounds rounds,
                  bool shared_state) {
  rounds.tile.load_weights();
  rounds.run({p.descent.rows * p.descent.starts, 1}, {p.context, p.observed, nullptr, true},
             Searching<Solver>{p.descent, rounds, p.until, shared_state});
}

RoundsNeeds search_needs(const Program& program, int state_size) {
  return {program, state_size, solver_team_width(program.inputs()), true};
}

}  // namespace

int64_t search_row_bytes(const Program& program) { return tile_bytes(search_needs(program, 0), 1); }

template <class Solver>
int64_t search(const SearchParams<Solver>& params, Launch launch) {
  if (params.running == 0 || !launch.workspace) return 0;
  const int state_size = params.descent.state_size();
  const bool shared_state = state_size <= kMaxSharedState && tile_bytes(search_needs(params.program, state_size), 1) <=
                                                                 limits(launch.device).shared_bytes;
  const RoundsPlan plan = plan_rounds(search_needs(params.program, shared_state ? state_size : 0),
                                      params.descent.rows * params.descent.starts, 1, launch.device);
  start("search", search_kernel<Solver>, plan.shape, launch, params, plan.rounds, shared_state);
  return 0;
}

template int64_t search(const SearchParams<Adam<float>>&, Launch);
template int64_t search(const SearchParams<QuasiNewton<float>>&, Launch);

}  // namespace tx::cuda
