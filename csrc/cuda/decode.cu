#include "cuda/decode.cuh"

namespace tx::cuda {
namespace {

struct Decoding {
  const DecodeParams& p;
  int dim;

  __device__ __forceinline__ Rounds::Job take(const WarpTeam&, Slot&, int row) const {
    return {p.latents + int64_t{row} * dim, row};
  }

  __device__ __forceinline__ const float* next(const WarpTeam& team, Slot& slot, RowLoss<float> loss, float*) const {
    if (p.observed.targets) Fits{p.distances, p.objectives}.write(team, slot, loss, p.prior, dim);
    return nullptr;
  }
};

__global__ void __launch_bounds__(kMaxThreads, 1)
    decode_kernel(const __grid_constant__ DecodeParams p, const __grid_constant__ Rounds rounds) {
  rounds.run({p.rows, 1}, {p.context, p.observed, p.points, 0, false, p.program.quantized != nullptr},
             Decoding{p, rounds.dim});
}

RoundsNeeds decode_needs(const Program& program) { return {program, 0, solver_team_width(program.inputs()), false}; }

}  // namespace

int64_t decode_row_bytes(const Program& program) { return row_bytes(decode_needs(program)); }

int64_t decode(const DecodeParams& params, Launch launch) {
  if (params.rows == 0 || !launch.workspace) return 0;
  const RoundsPlan plan = plan_rounds(decode_needs(params.program), params.rows, 1, launch.device);
  start("decode", decode_kernel, plan.shape, launch, params, plan.rounds);
  return 0;
}

}  // namespace tx::cuda
