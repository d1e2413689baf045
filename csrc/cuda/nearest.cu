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

__global__ void __launch_bounds__(kMaxThreads, 1)
    nearest_kernel(const __grid_constant__ NearestParams p, const __grid_constant__ Tile tile, int best) {
  const PackedOp& last = tile.op(tile.count - 1);
  const int inputs = tile.op(0).op.width, outputs = last.op.width, quads = quads_of(outputs), scores = best + 1;
  for (int64_t first = int64_t{blockIdx.x} * tile.rows; first < p.rows; first += int64_t{gridDim.x} * tile.rows) {
    const int used = static_cast<int>(lesser<int64_t>(tile.rows, p.rows - first));
    tile.fill(0, used, [&](int row, int j) {
      if (j == 0) tile.header(row).site = 0;
      return p.queries[(first + row) * inputs + j];
    });
    __syncthreads();
    tile.forward(tile.count - 1, used, {});
    for (int quad = 0; quad < quads; quad += kPanelQuads) {
      multiply(tile.product_of(last, used, quad, lesser(quads - quad, int{kPanelQuads}), scores));
      __syncthreads();
      for (int row = threadIdx.x / kWarp; row < used; row += blockDim.x / kWarp) {
        reduce_panel(tile.at(row, scores), 4 * quad, lesser(4 * (quad + kPanelQuads), outputs), outputs / p.groups,
                     tile.at<Best>(row, best), p.indices + (first + row) * p.groups);
      }
      __syncthreads();
    }
  }
}

int64_t nearest_stride(const Program& program) {
  return stride_for(record_quads(program, program.count - 1) + 1 + lesser(quads_of(program.outputs()), kPanelQuads));
}

}  // namespace

int64_t nearest_row_bytes(const Program& program) { return nearest_stride(program) * int{sizeof(float4)}; }

int64_t nearest(const NearestParams& params, Launch launch) {
  if (params.rows == 0 || !launch.workspace) return 0;
  const Program& program = params.program;
  const Limits device = limits(launch.device);
  const int64_t stride = nearest_stride(program);
  require_room(stride, device);
  const int rows = tallest_tile(ceil_div<int64_t>(params.rows, device.multiprocessors), device,
                                [&](int height) { return height * stride; });
  const Tile tile{reinterpret_cast<const float4*>(program.packed), 0, 0, program.count, rows, static_cast<int>(stride)};
  const Shape shape = shape_for(ceil_div<int64_t>(params.rows, rows), threads_for(lay_out(program), rows, kWarp),
                                rows * stride, device);
  start("nearest", nearest_kernel, shape, launch, params, tile,
        static_cast<int>(record_quads(program, program.count - 1)));
  return 0;
}

}  // namespace tx::cuda
