// The search for the nearest anchors, alone or as part of the choice of starts.
#include "cuda/tile.cuh"

namespace tx::cuda {
namespace {

// The scores are the program's last matrix. They are made a panel at a time, and reduced before the next.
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

// What is kept of a row from one program to the next. It lies between the programs' buffers and the panel of scores.
struct alignas(16) RowNotes {
  Best best;
  float mean_weight;
  bool masked;  // Whether the weighted search takes it.
};

enum Stage { kComplete, kWeighted, kGuess, kStages };

struct Stages {
  Tile tiles[kStages];  // Of the same rows and stride. An absent program has no operations.
  int row_states;
  int64_t* indices;  // [rows, groups]
};

struct TileOfQueries {
  const StartsParams& p;
  const Stages& s;
  int64_t first;
  int used;

  __device__ __forceinline__ void run() const {
    look();
    __syncthreads();
    const bool has_row = static_cast<int>(threadIdx.x) < used;
    for (int stage = 0; stage < kStages; ++stage) {
      if (s.tiles[stage].count && __syncthreads_or(has_row && takes(stage, threadIdx.x))) run_stage(stage);
    }
    if (!p.starts) return;
    for_each_cell(used, p.groups * p.dim, [&](int row, int cell) {
      const float* anchors =
          indices(row)[cell / p.dim] * p.dim + (row_states(row).masked ? p.weighted_anchors : p.complete_anchors);
      starts(row)[cell] = anchors[cell % p.dim];
    });
    __syncthreads();
  }

 private:
  __device__ __forceinline__ RowNotes& row_states(int row) const { return *s.tiles[0].at<RowNotes>(row, s.row_states); }
  __device__ __forceinline__ int64_t* indices(int row) const { return s.indices + (first + row) * p.groups; }

  __device__ __forceinline__ float* starts(int row) const {
    return p.starts + (first + row) * (p.groups + (p.guess.count > 0)) * p.dim;
  }

  __device__ __forceinline__ bool takes(int stage, int row) const {
    return stage == kGuess || row_states(row).masked == (stage == kWeighted);
  }

  __device__ __forceinline__ float target(int row, int j) const {
    const float x = p.targets[(first + row) * p.cells + j];
    return p.lowest ? clamp(x, p.lowest[j], p.highest[j]) : x;
  }

  __device__ __forceinline__ float weight(int row, int j, float x) const {
    return x != x ? 0.0f : p.weights ? p.weights[(first + row) * p.weight_stride + j] : 1.0f;
  }

  __device__ __forceinline__ void look() const {
    const WarpTeam warp(kWarp);
    for (int row = warp.first_row(); row < used; row += warp.count()) {
      float total = 0;
      int hidden = 0;
      warp.each(p.weighted.count ? p.cells : 0, [&](int j) {
        const float x = target(row, j);
        total += weight(row, j, x), hidden += x != x;
      });
      const RowNotes found{{}, warp.total_of(total) / float(p.cells), warp.total_of(hidden) > 0 || p.weights};
      if (warp.leads()) row_states(row) = found, s.tiles[0].header(row).site = 0;
    }
  }

  __device__ __forceinline__ float query(int stage, int row, int j) const {
    const int cell = j < p.cells ? j : j - p.cells;
    const float x = target(row, cell);
    if (stage == kComplete || !row_states(row).masked) return x;
    const float w = weight(row, cell, x);
    if (stage == kWeighted) return j >= p.cells || w == 0 ? w : w * (x - p.centre[cell]);
    const float trust = p.weights ? lesser(w / row_states(row).mean_weight, 1.0f) : w;
    if (trust == 1) return x;
    // The first half of an anchor's scores is -2 (its point - centre).
    const Tile& tile = s.tiles[kWeighted];
    const int anchor = static_cast<int>(indices(row)[0]);
    const float lent = p.centre[cell] - tile.op(tile.count - 1).forward.cell(tile.packed, cell, anchor) / 2;
    return w == 0 ? lent : lent + trust * (x - lent);
  }

  __device__ __forceinline__ void run_stage(int stage) const {
    const Tile& tile = s.tiles[stage];
    const PackedOp& last = tile.op(tile.count - 1);
    const int outputs = last.op.width, quads = quads_of(outputs), scores = s.row_states + 1;
    tile.fill(0, used, [&](int row, int j) { return query(stage, row, j); });
    __syncthreads();
    tile.forward(tile.count - 1, used, {}, false);
    for (int quad = 0; quad < quads; quad += kPanelQuads) {
      multiply(tile.product_of(last, used, quad, lesser(quads - quad, int{kPanelQuads}), scores));
      __syncthreads();
      const WarpTeam warp(kWarp);
      const int begin = 4 * quad, end = lesser(4 * (quad + kPanelQuads), outputs);
      for (int row = warp.first_row(); row < used; row += warp.count()) {
        const float* const found = tile.at(row, scores);
        if (stage == kGuess) {
          warp.each(end - begin, [&](int i) { starts(row)[p.groups * p.dim + begin + i] = found[i]; });
        } else if (takes(stage, row)) {
          reduce_panel(found, begin, end, outputs / p.groups, &row_states(row).best, indices(row));
        }
      }
      __syncthreads();
    }
  }
};

__global__ void __launch_bounds__(kMaxThreads, 1)
    nearest_kernel(const __grid_constant__ StartsParams p, const __grid_constant__ Stages stages) {
  const int rows = stages.tiles[0].rows;
  for (int64_t first = int64_t{blockIdx.x} * rows; first < p.rows; first += int64_t{gridDim.x} * rows) {
    TileOfQueries{p, stages, first, static_cast<int>(lesser<int64_t>(rows, p.rows - first))}.run();
  }
}

void run_stages(const char* name, const StartsParams& params, int64_t* indices, Launch launch) {
  const Program* const programs[] = {&params.complete, &params.weighted, &params.guess};
  int64_t row_states = 0, panel = 0;
  for (const Program* program : programs) {
    if (!program->count) continue;
    row_states = greater(row_states, record_quads(*program, program->count - 1));
    panel = greater<int64_t>(panel, lesser(quads_of(program->outputs()), kPanelQuads));
  }
  const Limits device = limits(launch.device);
  const int64_t stride = stride_for(row_states + 1 + panel);
  require_room(stride, device);
  const int rows = tallest_tile(ceil_div<int64_t>(params.rows, device.multiprocessors), device,
                                [&](int height) { return height * stride; });
  Stages stages{{}, static_cast<int>(row_states), indices};
  int threads = 0;
  for (int stage = 0; stage < kStages; ++stage) {
    const Program& program = *programs[stage];
    stages.tiles[stage] = {
        reinterpret_cast<const float4*>(program.packed), 0, 0, program.count, rows, static_cast<int>(stride)};
    threads = greater(threads, threads_for(lay_out(program), rows, kWarp));
  }
  start(name, nearest_kernel, shape_for(ceil_div<int64_t>(params.rows, rows), threads, rows * stride, device), launch,
        params, stages);
}

}  // namespace

// With a whole panel, so that programs that fit one by one also fit together.
int64_t nearest_row_bytes(const Program& program) {
  return stride_for(record_quads(program, program.count - 1) + 1 + kPanelQuads) * int{sizeof(float4)};
}

int64_t nearest(const NearestParams& params, Launch launch) {
  StartsParams alone{};
  alone.complete = params.program, alone.targets = params.queries;
  alone.rows = params.rows, alone.cells = params.program.inputs(), alone.groups = params.groups;
  if (params.rows && launch.workspace) run_stages("nearest", alone, params.indices, launch);
  return 0;
}

int64_t choose_starts(const StartsParams& params, Launch launch) {
  if (params.rows && launch.workspace) {
    run_stages("choose_starts", params, static_cast<int64_t*>(launch.workspace), launch);
  }
  return params.rows * params.groups * int{sizeof(int64_t)};
}

}  // namespace tx::cuda
