// The work on a descent that needs no decoder.
#include "cuda/projection.h"
#include "cuda/team.cuh"

namespace tx::cuda {
namespace {

constexpr int kPhaseThreads = 128;

template <class T, class Solver>
__global__ void __launch_bounds__(kPhaseThreads, 1)
    phase_kernel(const __grid_constant__ PhaseParams<T, Solver> params, int team_width) {
  const WarpTeam team(team_width);
  const int64_t i = int64_t{blockIdx.x} * team.count() + team.first_row();
  if (i < params.count) params.run(team, i);
}

}  // namespace

template <class T, class Solver>
int64_t run_phase(const PhaseParams<T, Solver>& params, Launch launch) {
  if (params.count == 0 || !launch.workspace) return 0;
  const int width = solver_team_width(params.descent.dim());
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(params.count, kPhaseThreads / width));
  start("phase", phase_kernel<T, Solver>, {blocks, kPhaseThreads}, launch, params, width);
  return 0;
}

template int64_t run_phase(const PhaseParams<float, Adam<float>>&, Launch);
template int64_t run_phase(const PhaseParams<double, Adam<double>>&, Launch);
template int64_t run_phase(const PhaseParams<float, QuasiNewton<float>>&, Launch);
template int64_t run_phase(const PhaseParams<double, QuasiNewton<double>>&, Launch);

}  // namespace tx::cuda
