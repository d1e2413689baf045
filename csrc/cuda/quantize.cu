// Making the fp16 matrices of cuda/half_product.cuh from the packed ones.
#include <utility>

#include "cuda/pack.cuh"

namespace tx::cuda {
namespace {

constexpr int kThreads = 256;

// A packed matrix, or its transpose.
struct Source {
  const float4* packed;
  PackedMatrix matrix;
  bool transposed;

  __device__ __forceinline__ float cell(int k, int j) const {
    return transposed ? matrix.cell(packed, j, k) : matrix.cell(packed, k, j);
  }
};

__device__ __forceinline__ int warp_in_grid() { return blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp; }

// A warp finds the scale of each output, after dividing by the inputs' scales if `relative`. The padding's is 0.
__global__ void __launch_bounds__(kThreads)
    scales_kernel(Source source, HalfMatrix m, bool relative, float4* quantized) {
  const int j = warp_in_grid();
  if (j >= round_up(m.width, 4)) return;
  const WarpTeam warp(kWarp);
  const float* const inputs = reinterpret_cast<const float*>(quantized + m.input_scales);
  const float largest =
      warp.most(m.depth, [&](int k) { return fabsf(source.cell(k, j)) / (relative ? inputs[k] : 1); });
  if (warp.leads()) reinterpret_cast<float*>(quantized + m.output_scales)[j] = j < m.width ? scale_for(largest) : 0.0f;
}

// A warp writes each fragment's weights in rows, loads them, and writes the fragment in their place.
__global__ void __launch_bounds__(kThreads) fragments_kernel(Source source, HalfMatrix m, float4* quantized) {
  const int index = warp_in_grid();
  if (index >= m.panels() * m.steps()) return;
  const float* const inputs = reinterpret_cast<const float*>(quantized + m.input_scales);
  const float* const outputs = reinterpret_cast<const float*>(quantized + m.output_scales);
  float4* const place = quantized + m.fragments + index * StoredFragment::kQuads;
  __half* const fp16 = reinterpret_cast<__half*>(place);
  WarpTeam(kWarp).each(kPanel * kStep, [&](int cell) {
    const int j = index / m.steps() * kPanel + cell / kStep, k = index % m.steps() * kStep + cell % kStep;
    const bool inside = j < m.width && k < m.depth;
    fp16[cell] = __float2half_rn(inside ? source.cell(k, j) / inputs[k] / outputs[j] * kHeadroom : 0.0f);
  });
  __syncwarp();
  WeightFragment fragment;
  wmma::load_matrix_sync(fragment, fp16, kStep);
  StoredFragment stored;
  __builtin_memcpy(&stored, fragment.x, sizeof stored);
  __syncwarp();
  stored.write(place);
}

Shape warps(int64_t count) { return {static_cast<unsigned>(ceil_div<int64_t>(count, kThreads / kWarp)), kThreads}; }

}  // namespace

int64_t quantized_program_size(const Program& program, int device) {
  return search_tile_rows(program, true, device) ? lay_out(program).half_quads * int{sizeof(float4)} : 0;
}

int64_t half_weight_count(const Program& program) {
  int64_t count = 0;
  for (const PackedOp& p : lay_out(program).ops) count += int64_t{p.half_forward.depth} * p.half_forward.width;
  return count;
}

int64_t quantize_program(const Program& program, Launch launch) {
  if (!launch.workspace) return 0;
  float4* const quantized = static_cast<float4*>(program.quantized);
  for (const PackedOp& p : lay_out(program).ops) {
    const HalfMatrix m = p.half_forward, transpose{0, m.output_scales, m.input_scales, m.width, m.depth};
    if (m.depth == 0) continue;
    const Source forward{reinterpret_cast<const float4*>(program.packed), p.forward, false};
    const Source backward{forward.packed, p.forward, true};
    // The inputs' scales come first. The other order fails on a triangular matrix whose inputs differ in scale.
    start("quantize_program", scales_kernel, warps(round_up(m.depth, 4)), launch, backward, transpose, false,
          quantized);
    start("quantize_program", scales_kernel, warps(round_up(m.width, 4)), launch, forward, m, true, quantized);
    for (const auto& [source, half] : {std::pair{forward, m}, std::pair{backward, p.half_backward}}) {
      if (half.depth == 0) continue;
      start("quantize_program", fragments_kernel, warps(half.panels() * half.steps()), launch, source, half, quantized);
    }
  }
  return 0;
}

}  // namespace tx::cuda
