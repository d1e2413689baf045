// The solvers' kernels: a whole solve in one launch, and one step for decoders that autograd evaluates.
#include <stdexcept>

#include "cuda/mlp.cuh"

namespace tx::cuda {
namespace {

constexpr int kMaxSharedState = 1024;  // In floats. Larger states would crowd out rows, and go in the workspace.
constexpr int kCounterBytes = 256;
constexpr int kStepThreads = 128;

// Shuffles cost more than they save on the shortest latents.
int solver_team_width(int dim) { return dim <= 4 ? 1 : team_width(dim); }

// A job in flight. It is followed in its record by the latent to evaluate next, and by the solver's state if that fits.
struct alignas(16) Slot {
  int job;    // -1 once there are none left.
  int row;    // The row of the tile in which it is evaluated.
  int fresh;  // Whether the solver has yet to begin it.
  float value, size;
};
constexpr int kSlotQuads = sizeof(Slot) / sizeof(float4);

struct Queue {
  int jobs;
  unsigned* taken;  // Counts the jobs handed out after each slot's first; null if there are none.
  float* states;    // [blocks, rows, state size]; null if they follow the slots in shared memory.
  int team_width;
};

// Keeps a tile of jobs in flight. A job that stops gives its slot to the next, so no job waits for a harder one.
template <class Solver>
struct TileSolver {
  const SolveParams<Solver>& p;
  const Tile& tile;
  const Queue& queue;

  __device__ __forceinline__ void run() const {
    tile.load_weights();
    for (bool first = true;; first = false) {
      step_all(first);
      __syncthreads();
      const int live = gather();
      if (live == 0) return;
      __syncthreads();
      tile.forward<true>(height_for(live));
      compare();
      __syncthreads();
      tile.backward(height_for(live));
    }
  }

 private:
  __device__ __forceinline__ Slot* slot(int s) const { return tile.at<Slot>(s, tile.extra); }

  __device__ __forceinline__ int latent_quads() const { return ceil_div(tile.inputs, 4); }

  __device__ __forceinline__ const float* start_of(int job) const { return p.starts + int64_t{job} * tile.inputs; }

  __device__ __forceinline__ float* state_of(int s) const {
    if (queue.states) return queue.states + (int64_t{blockIdx.x} * tile.rows + s) * p.solver.state_size();
    return tile.at(s, tile.extra + kSlotQuads + latent_quads());
  }

  // Gives every slot the latent to evaluate next, or empties it.
  __device__ __forceinline__ void step_all(bool first) const {
    const WarpTeam team(queue.team_width);
    for (int s = team.first_row(); s < tile.rows; s += team.count()) {
      if (first) {
        assign(team, s, blockIdx.x * tile.rows + s);
      } else if (const Slot held = *slot(s); held.job >= 0 && !advance(team, s, held)) {
        assign(team, s, next_job(team));
      }
    }
  }

  __device__ __forceinline__ unsigned next_job(const WarpTeam& team) const {
    if (!queue.taken) return queue.jobs;
    return gridDim.x * tile.rows + team.from_leader(team.leads() ? atomicAdd(queue.taken, 1u) : 0u);
  }

  // The solver begins a job only after its first evaluation, which also measures the size of the target.
  __device__ __forceinline__ void assign(const WarpTeam& team, int s, unsigned job) const {
    const bool exists = job < static_cast<unsigned>(queue.jobs);
    team.publish(slot(s), Slot{exists ? static_cast<int>(job) : -1, s, true, 0, 0});
    if (exists) propose(team, s, [&](int i) { return p.solver.latent.confine(i, start_of(job)[i]); });
  }

  // Returns whether the job goes on.
  __device__ __forceinline__ bool advance(const WarpTeam& team, int s, const Slot& held) const {
    float* state = state_of(s);
    if (held.fresh) {
      p.solver.begin(team, state, start_of(held.job), held.size);
      team.publish(&slot(s)->fresh, 0);
    }
    const Outcome<float> outcome = p.solver.advance(team, state, held.value, tile.at(held.row, 0));
    if (outcome.status == Status::kRunning) {
      propose(team, s, [&](int i) { return state[i]; });
      return true;
    }
    team.each(tile.inputs, [&](int i) { p.latents[int64_t{held.job} * tile.inputs + i] = state[i]; });
    if (team.leads()) p.results.write(held.job, outcome);
    return false;
  }

  template <class Coordinate>
  __device__ __forceinline__ void propose(const WarpTeam& team, int s, Coordinate coordinate) const {
    float* latent = tile.at(s, tile.extra + kSlotQuads);
    team.each(4 * latent_quads(), [&](int i) { latent[i] = i < tile.inputs ? coordinate(i) : 0.0f; });
  }

  // Puts the live jobs' latents in the first rows, so that the last few jobs do not pay for a whole tile. Every warp
  // counts the slots for itself, and thread s moves slot s. Returns how many are live.
  __device__ __forceinline__ int gather() const {
    const int lane = threadIdx.x % kWarp;
    int live = 0;
    for (int s = lane; s - lane < tile.rows; s += kWarp) {
      const bool held = s < tile.rows && slot(s)->job >= 0;
      const unsigned ballot = __ballot_sync(kWholeWarp, held);
      if (held && s == static_cast<int>(threadIdx.x)) {
        const int row = slot(s)->row = live + __popc(ballot & ((1u << lane) - 1));
        const float4* latent = tile.at<float4>(s, tile.extra + kSlotQuads);
        for (int quad = 0; quad < latent_quads(); ++quad) tile.at<float4>(row, 0)[quad] = latent[quad];
      }
      live += __popc(ballot);
    }
    return live;
  }

  // Turns each job's outputs into its value, and into the gradient that the backward pass starts from.
  __device__ __forceinline__ void compare() const {
    const WarpTeam team(tile.output_team);
    for (int s = team.first_row(); s < tile.rows; s += team.count()) {
      const int job = slot(s)->job, row = slot(s)->row;
      if (job < 0) continue;
      const float* target = p.targets + int64_t{job / p.starts_per_row} * tile.outputs;
      const float* output = tile.at(row, tile.output_of(tile.depth - 1));
      float* slopes = tile.at(row, tile.slopes_of(tile.depth - 1));
      float squares = 0, size = 0;
      team.each<4>(tile.outputs, [&](int j) {
        const float x = __ldg(target + j), difference = residual(output[j], x), from_zero = residual(0.0f, x);
        slopes[j] *= difference;
        squares = fmaf(difference, difference, squares);
        size = fmaf(from_zero, from_zero, size);
      });
      team.each(tile.inputs, [&](int i) { tile.at(row, 0)[i] = 1.0f; });  // The slopes of the input.
      squares = team.total_of(squares), size = team.total_of(size);
      if (team.leads()) slot(s)->value = squares / 2, slot(s)->size = size / 2;
    }
  }
};

template <class Solver>
__global__ void __launch_bounds__(kMaxThreads, 1)
    solve_kernel(const __grid_constant__ SolveParams<Solver> params, const __grid_constant__ Tile tile,
                 const __grid_constant__ Queue queue) {
  TileSolver<Solver>{params, tile, queue}.run();
}

template <class T, class Solver>
__global__ void __launch_bounds__(kStepThreads, 1)
    step_kernel(const __grid_constant__ StepParams<T, Solver> params, int team_width) {
  const WarpTeam team(team_width);
  const int64_t i = int64_t{blockIdx.x} * team.count() + team.first_row();
  if (i < params.count) params.run(team, i);
}

TileNeeds solve_needs(const Mlp& mlp, int state_size) {
  return {mlp, mlp.depth, true, kSlotQuads + ceil_div(mlp.layers[0].inputs, 4) + ceil_div(state_size, 4)};
}

}  // namespace

int64_t solve_row_bytes(const Mlp& mlp) { return row_bytes(solve_needs(mlp, 0)); }

template <class Solver>
int64_t solve(const SolveParams<Solver>& params, Launch launch) {
  const int64_t jobs = params.rows * params.starts_per_row;
  if (jobs == 0) return 0;
  if (jobs > INT32_MAX) throw std::invalid_argument("one launch takes fewer than 2^31 starts");
  const int state_size = params.solver.state_size(), width = solver_team_width(params.solver.latent.dim);
  const bool shared_state = state_size <= kMaxSharedState &&
                            row_bytes(solve_needs(params.mlp, state_size)) <= limits(launch.device).shared_bytes;
  const TilePlan plan = plan_tiles(solve_needs(params.mlp, shared_state ? state_size : 0), jobs, width, launch.device);
  const int64_t slots = int64_t{plan.shape.blocks.x} * plan.tile.rows;
  if (launch.workspace) {
    const Queue queue{static_cast<int>(jobs), jobs > slots ? static_cast<unsigned*>(launch.workspace) : nullptr,
                      shared_state ? nullptr : static_cast<float*>(launch.workspace) + kCounterBytes / 4, width};
    if (queue.taken) clear(queue.taken, sizeof(unsigned), launch);
    start("solve", solve_kernel<Solver>, plan.shape, launch, params, plan.tile, queue);
  }
  return kCounterBytes + (shared_state ? 0 : slots * state_size * int{sizeof(float)});
}

template <class T, class Solver>
int64_t step(const StepParams<T, Solver>& params, Launch launch) {
  if (params.count == 0 || !launch.workspace) return 0;
  const int width = solver_team_width(params.solver.latent.dim);
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(params.count, kStepThreads / width));
  start("step", step_kernel<T, Solver>, {blocks, kStepThreads}, launch, params, width);
  return 0;
}

template int64_t solve(const SolveParams<Adam<float>>&, Launch);
template int64_t solve(const SolveParams<QuasiNewton<float>>&, Launch);
template int64_t step(const StepParams<float, Adam<float>>&, Launch);
template int64_t step(const StepParams<double, Adam<double>>&, Launch);
template int64_t step(const StepParams<float, QuasiNewton<float>>&, Launch);
template int64_t step(const StepParams<double, QuasiNewton<double>>&, Launch);

}  // namespace tx::cuda
