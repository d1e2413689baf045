// The kernels that only run an MLP forward: `decode` and `nearest`.
#include "cuda/mlp.cuh"

namespace tx::cuda {
namespace {

// Runs the tile's layers on each of this block's tiles of `inputs`, and then calls `finish(first row, rows)`.
template <class Finish>
__device__ __forceinline__ void for_each_tile(const Tile& tile, const float* inputs, int64_t rows, Finish finish) {
  for (int64_t first = int64_t{blockIdx.x} * tile.rows; first < rows; first += int64_t{gridDim.x} * tile.rows) {
    const int count = static_cast<int>(lesser<int64_t>(tile.rows, rows - first));
    // The last tile's inputs are no longer read, and its outputs are not overwritten before the barrier.
    tile.load_inputs(inputs, first, count);
    __syncthreads();
    tile.forward<false>(height_for(count));
    finish(first, count);
  }
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    decode_kernel(const __grid_constant__ DecodeParams p, const __grid_constant__ Tile tile) {
  for_each_tile(tile, p.latents, p.rows, [&](int64_t first, int count) {
    const WarpTeam team(tile.output_team);
    for (int row = team.first_row(); row < count; row += team.count()) {
      const float* output = tile.at(row, tile.output_of(tile.depth - 1));
      const int64_t at = first + row;
      team.each(tile.outputs, [&](int j) { p.points[at * tile.outputs + j] = output[j]; });
      if (!p.observed.targets) continue;
      const RowLoss<float> loss = compare(team, p.observed, at, output, tile.outputs, [](int, float) {});
      const float penalty = p.prior.of_row(at).value(team, tile.inputs, p.latents + at * tile.inputs);
      if (team.leads()) p.distances[at] = sqrtf(loss.squares), p.objectives[at] = loss.value + penalty;
    }
  });
}

// The scores are the MLP's last layer. They are made a panel at a time, and reduced before the next.
constexpr int kPanelQuads = 256;

struct Best {
  float score;
  int index;

  // Ties go to the first, and NaN never wins.
  __device__ __forceinline__ void consider(float other, int other_index) {
    if (other < score || (other == score && other_index < index)) *this = {other, other_index};
  }
};

// A warp takes in one row's scores for the outputs [begin, end). `carried` is the best of a group that spans panels.
__device__ __forceinline__ void reduce_panel(const float* scores, int begin, int end, int group_size, Best* carried,
                                             int64_t* indices) {
  const WarpTeam warp(kWarp);
  for (int group = begin / group_size; group * group_size < end; ++group) {
    const int first = group * group_size, from = greater(first, begin), to = lesser(first + group_size, end);
    Best best = first < begin && warp.leads() ? *carried : Best{INFINITY, first};
    warp.each(to - from, [&](int i) { best.consider(scores[from - begin + i], from + i); });
    for (int bit = 1; bit < kWarp; bit *= 2) {
      const float score = __shfl_xor_sync(kWholeWarp, best.score, bit);
      best.consider(score, __shfl_xor_sync(kWholeWarp, best.index, bit));
    }
    if (!warp.leads()) continue;
    *carried = best;
    indices[group] = best.index;
  }
}

__global__ void __launch_bounds__(kMaxThreads, 1)
    nearest_kernel(const __grid_constant__ NearestParams p, const __grid_constant__ Tile tile) {
  for_each_tile(tile, p.queries, p.rows, [&](int64_t first, int count) {
    const int quads = ceil_div(tile.outputs, 4), scores = tile.extra + 1;
    for (int quad = 0; quad < quads; quad += kPanelQuads) {
      tile.apply_linear(tile.depth, height_for(count), quad, lesser(quads - quad, int{kPanelQuads}), scores);
      __syncthreads();
      for (int row = threadIdx.x / kWarp; row < count; row += blockDim.x / kWarp) {
        reduce_panel(tile.at(row, scores), 4 * quad, lesser(4 * (quad + kPanelQuads), tile.outputs),
                     tile.outputs / p.groups, tile.at<Best>(row, tile.extra), p.indices + (first + row) * p.groups);
      }
      __syncthreads();
    }
  });
}

TileNeeds decode_needs(const Mlp& mlp) { return {mlp, mlp.depth, false, 0}; }

TileNeeds nearest_needs(const Mlp& mlp) {
  return {mlp, mlp.depth - 1, false, 1 + lesser(ceil_div(mlp.layers[mlp.depth - 1].outputs, 4), kPanelQuads)};
}

}  // namespace

int64_t decode_row_bytes(const Mlp& mlp) { return row_bytes(decode_needs(mlp)); }

int64_t decode(const DecodeParams& params, Launch launch) {
  if (params.rows == 0 || !launch.workspace) return 0;
  const TilePlan plan = plan_tiles(decode_needs(params.mlp), params.rows, 1, launch.device);
  start("decode", decode_kernel, plan.shape, launch, params, plan.tile);
  return 0;
}

int64_t nearest_row_bytes(const Mlp& mlp) { return row_bytes(nearest_needs(mlp)); }

int64_t nearest(const NearestParams& params, Launch launch) {
  if (params.rows == 0 || !launch.workspace) return 0;
  const TilePlan plan = plan_tiles(nearest_needs(params.mlp), params.rows, kWarp, launch.device);
  start("nearest", nearest_kernel, plan.shape, launch, params, plan.tile);
  return 0;
}

}  // namespace tx::cuda
