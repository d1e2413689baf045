#include "cuda/decode.cuh"

namespace tx::cuda {
namespace {

__global__ void __launch_bounds__(kMaxThreads, 1)
    decode_kernel(const __grid_constant__ DecodeParams p, const __grid_constant__ Rounds rounds) {
  rounds.run({p.rows, 1}, {p.context, p.observed, p.points, false}, Decoding{p, rounds.dim});
}

RoundsNeeds decode_needs(const Program& program) { return {program, 0, solver_team_width(program.inputs()), false}; }

}  // namespace

int64_t decode_row_bytes(const Program& program) { return tile_bytes(decode_needs(program), 1); }

int64_t decode(const DecodeParams& params, Launch launch) {
  if (params.rows == 0 || !launch.workspace) return 0;
  const RoundsPlan plan = plan_rounds(decode_needs(params.program), params.rows, 1, launch.device);
  start("decode", decode_kernel, plan.shape, launch, params, plan.rounds);
  return 0;
}

}  // namespace tx::cuda
