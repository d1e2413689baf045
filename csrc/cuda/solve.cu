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

// The job in a row of the tile.
struct alignas(16) Slot {
  int job;    // -1 once there are none left.
  int fresh;  // Whether the solver has yet to begin it.
  float value, size;
};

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
    for (bool running = step_all(true); __syncthreads_or(running); running = step_all(false)) {
      tile.forward<true>();
      compare();
      __syncthreads();
      tile.backward();
    }
  }

 private:
  __device__ __forceinline__ Slot* slot(int row) const { return tile.at<Slot>(row, tile.extra); }

  __device__ __forceinline__ const float* start_of(int job) const { return p.starts + int64_t{job} * tile.inputs; }

  // Turns each row's outputs into its value, and into the gradient that the backward pass starts from.
  __device__ __forceinline__ void compare() const {
    const WarpTeam team(tile.output_team);
    for (int row = team.first_row(); row < tile.rows; row += team.count()) {
      const int job = slot(row)->job;
      if (job < 0) continue;
      const float* __restrict__ target = p.targets + int64_t{job / p.starts_per_row} * tile.outputs;
      const float* output = tile.at(row, tile.output_of(tile.depth - 1));
      float* slopes = tile.at(row, tile.slopes_of(tile.depth - 1));
      float squares = 0, size = 0;
      team.each<4>(tile.outputs, [&](int j) {
        const float x = __ldg(target + j), difference = residual(output[j], x), from_zero = residual(0.0f, x);
        slopes[j] *= difference;
        squares = fmaf(difference, difference, squares);
        size = fmaf(from_zero, from_zero, size);
      });
      team.each(tile.inputs, [&](int i) { tile.at(row, 0)[i] = 1.0f; });
      squares = team.total_of(squares), size = team.total_of(size);
      if (team.leads()) slot(row)->value = squares / 2, slot(row)->size = size / 2;
    }
  }

  // Gives every row the latent to evaluate next, and returns whether any of this thread's rows has one.
  __device__ __forceinline__ bool step_all(bool first) const {
    const WarpTeam team(queue.team_width);
    bool running = false;
    for (int row = team.first_row(); row < tile.rows; row += team.count()) {
      if (first) {
        running |= assign(team, row, blockIdx.x * tile.rows + row);
      } else if (const Slot held = *slot(row); held.job >= 0) {
        running |= advance(team, row, held) || assign(team, row, next_job(team));
      }
    }
    return running;
  }

  __device__ __forceinline__ unsigned next_job(const WarpTeam& team) const {
    if (!queue.taken) return queue.jobs;
    return gridDim.x * tile.rows + team.from_leader(team.leads() ? atomicAdd(queue.taken, 1u) : 0u);
  }

  // The solver begins a job only after its first evaluation, which also measures the size of the target.
  __device__ __forceinline__ bool assign(const WarpTeam& team, int row, unsigned job) const {
    const bool exists = job < static_cast<unsigned>(queue.jobs);
    team.publish(slot(row), Slot{exists ? static_cast<int>(job) : -1, true, 0, 0});
    set_input(team, row, [&](int i) { return exists ? p.solver.latent.confine(i, start_of(job)[i]) : 0.0f; });
    return exists;
  }

  // Returns whether the job goes on.
  __device__ __forceinline__ bool advance(const WarpTeam& team, int row, const Slot& held) const {
    float* state = queue.states ? queue.states + (int64_t{blockIdx.x} * tile.rows + row) * p.solver.state_size()
                                : tile.at(row, tile.extra + 1);
    if (held.fresh) {
      p.solver.begin(team, state, start_of(held.job), held.size);
      team.publish(&slot(row)->fresh, 0);
    }
    const Outcome<float> outcome = p.solver.advance(team, state, held.value, tile.at(row, 0));
    if (outcome.status == Status::kRunning) {
      set_input(team, row, [&](int i) { return state[i]; });
      return true;
    }
    team.each(tile.inputs, [&](int i) { p.latents[int64_t{held.job} * tile.inputs + i] = state[i]; });
    if (team.leads()) p.results.write(held.job, outcome);
    return false;
  }

  template <class Value>
  __device__ __forceinline__ void set_input(const WarpTeam& team, int row, Value value) const {
    team.each(round_up(tile.inputs, 4), [&](int i) { tile.at(row, 0)[i] = i < tile.inputs ? value(i) : 0.0f; });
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

TileNeeds solve_needs(const Mlp& mlp, int state_size) { return {mlp, mlp.depth, true, 1 + ceil_div(state_size, 4)}; }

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
