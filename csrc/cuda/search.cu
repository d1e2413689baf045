// The solvers' kernels: a search by a fused decoder in one launch, and the phases that need no decoder.
#include <stdexcept>

#include "cuda/mlp.cuh"

namespace tx::cuda {
namespace {

constexpr int kMaxSharedState = 1024;  // In floats. Larger states would crowd out rows, and stay in global memory.
constexpr int kPhaseThreads = 128;

// Shuffles cost more than they save on the shortest latents.
int solver_team_width(int dim) { return dim <= 4 ? 1 : team_width(dim); }

// A job in flight. It is followed in its record by the latent to evaluate next, and by the job's state if that fits.
struct alignas(16) Slot {
  int job;  // -1 once there are none left.
  int row;  // The row of the tile in which it is evaluated.
  Evaluation<float> loss;
};
constexpr int kSlotQuads = sizeof(Slot) / sizeof(float4);

struct Queue {
  int jobs;
  unsigned* taken;    // Counts the jobs handed out after each slot's first; null if there are none.
  bool shared_state;  // Whether a job's state is copied to shared memory while it is in flight.
  int team_width;
};

// Keeps a tile of jobs in flight. A job that stops gives its slot to the next, so no job waits for a harder one.
template <class Solver>
struct TileSearch {
  const SearchParams<Solver>& p;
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
      compare_all();
      __syncthreads();
      tile.backward(height_for(live));
    }
  }

 private:
  __device__ __forceinline__ Slot* slot(int s) const { return tile.at<Slot>(s, tile.extra); }

  __device__ __forceinline__ int latent_quads() const { return ceil_div(tile.inputs, 4); }

  __device__ __forceinline__ float* state_of(int s, int job) const {
    return queue.shared_state ? tile.at(s, tile.extra + kSlotQuads + latent_quads()) : p.descent.state_of(job);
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

  // Takes the first job, from this one on in the queue, that is running.
  __device__ __forceinline__ void assign(const WarpTeam& team, int s, unsigned job) const {
    const auto jobs = static_cast<unsigned>(queue.jobs);
    while (job < jobs && !goes_on(p.descent.progress(p.descent.state_of(job)), p.until)) job = next_job(team);
    team.publish(slot(s), Slot{job < jobs ? static_cast<int>(job) : -1, s, {}});
    if (job >= jobs) return;
    move_state(team, p.descent.state_of(job), state_of(s, job));
    propose(team, s, state_of(s, job));
  }

  // Returns whether the job goes on.
  __device__ __forceinline__ bool advance(const WarpTeam& team, int s, const Slot& held) const {
    float* state = state_of(s, held.job);
    if (goes_on(p.descent.advance(team, held.job / p.descent.starts, state, held.loss, tile.at(held.row, 0)),
                p.until)) {
      propose(team, s, state);
      return true;
    }
    move_state(team, state, p.descent.state_of(held.job));
    return false;
  }

  __device__ __forceinline__ void move_state(const WarpTeam& team, const float* from, float* to) const {
    if (!queue.shared_state) return;
    team.each(p.descent.state_size(), [&](int i) { to[i] = from[i]; });
    team.sync();
  }

  __device__ __forceinline__ void propose(const WarpTeam& team, int s, const float* state) const {
    float* latent = tile.at(s, tile.extra + kSlotQuads);
    team.each(4 * latent_quads(), [&](int i) { latent[i] = i < tile.inputs ? p.descent.trial(state)[i] : 0.0f; });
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

  // Turns each job's outputs into its loss, and into the gradient that the backward pass starts from.
  __device__ __forceinline__ void compare_all() const {
    const WarpTeam team(tile.output_team);
    for (int s = team.first_row(); s < tile.rows; s += team.count()) {
      const int job = slot(s)->job, row = slot(s)->row;
      if (job < 0) continue;
      const float* output = tile.at(row, tile.output_of(tile.depth - 1));
      float* slopes = tile.at(row, tile.slopes_of(tile.depth - 1));
      const RowLoss<float> loss = compare(team, p.observed, job / p.descent.starts, output, tile.outputs,
                                          [&](int j, float gradient) { slopes[j] *= gradient; });
      team.each(tile.inputs, [&](int i) { tile.at(row, 0)[i] = 1.0f; });  // The slopes of the input.
      if (team.leads()) slot(s)->loss = {loss.value, loss.sensitivity};
    }
  }
};

template <class Solver>
__global__ void __launch_bounds__(kMaxThreads, 1)
    search_kernel(const __grid_constant__ SearchParams<Solver> params, const __grid_constant__ Tile tile,
                  const __grid_constant__ Queue queue) {
  TileSearch<Solver>{params, tile, queue}.run();
}

template <class T, class Solver>
__global__ void __launch_bounds__(kPhaseThreads, 1)
    phase_kernel(const __grid_constant__ PhaseParams<T, Solver> params, int team_width) {
  const WarpTeam team(team_width);
  const int64_t i = int64_t{blockIdx.x} * team.count() + team.first_row();
  if (i < params.count) params.run(team, i);
}

TileNeeds search_needs(const Mlp& mlp, int state_size) {
  return {mlp, mlp.depth, true, kSlotQuads + ceil_div(mlp.layers[0].inputs, 4) + ceil_div(state_size, 4)};
}

}  // namespace

int64_t search_row_bytes(const Mlp& mlp) { return row_bytes(search_needs(mlp, 0)); }

template <class Solver>
int64_t search(const SearchParams<Solver>& params, Launch launch) {
  const int64_t jobs = params.descent.rows * params.descent.starts;
  if (params.running == 0) return 0;
  if (jobs > INT32_MAX) throw std::invalid_argument("one launch takes fewer than 2^31 starts");
  const int state_size = params.descent.state_size(), width = solver_team_width(params.descent.dim());
  const bool shared_state = state_size <= kMaxSharedState &&
                            row_bytes(search_needs(params.mlp, state_size)) <= limits(launch.device).shared_bytes;
  const TilePlan plan =
      plan_tiles(search_needs(params.mlp, shared_state ? state_size : 0), params.running, width, launch.device);
  if (launch.workspace) {
    const bool queued = jobs > int64_t{plan.shape.blocks.x} * plan.tile.rows;
    const Queue queue{static_cast<int>(jobs), queued ? static_cast<unsigned*>(launch.workspace) : nullptr, shared_state,
                      width};
    if (queued) clear(queue.taken, sizeof(unsigned), launch);
    start("search", search_kernel<Solver>, plan.shape, launch, params, plan.tile, queue);
  }
  return sizeof(unsigned);
}

template <class T, class Solver>
int64_t run_phase(const PhaseParams<T, Solver>& params, Launch launch) {
  if (params.count == 0 || !launch.workspace) return 0;
  const int width = solver_team_width(params.descent.dim());
  const auto blocks = static_cast<unsigned>(ceil_div<int64_t>(params.count, kPhaseThreads / width));
  start("phase", phase_kernel<T, Solver>, {blocks, kPhaseThreads}, launch, params, width);
  return 0;
}

template int64_t search(const SearchParams<Adam<float>>&, Launch);
template int64_t search(const SearchParams<QuasiNewton<float>>&, Launch);
template int64_t run_phase(const PhaseParams<float, Adam<float>>&, Launch);
template int64_t run_phase(const PhaseParams<double, Adam<double>>&, Launch);
template int64_t run_phase(const PhaseParams<float, QuasiNewton<float>>&, Launch);
template int64_t run_phase(const PhaseParams<double, QuasiNewton<double>>&, Launch);

}  // namespace tx::cuda
