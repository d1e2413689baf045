#include <stdexcept>

#include "core/operations.h"
#include "cuda/pack.cuh"
#include "cuda/team.cuh"

namespace tx::cuda {
namespace {

constexpr int kPackThreads = 256;

// Adds `quads` to the `length` of a buffer, from a line of the cache on, and returns where they start.
int take(int64_t& length, int64_t quads) {
  const int64_t start = round_up<int64_t>(length, 8);
  length = start + quads;
  return static_cast<int>(start);
}

// Slices are added while they occupy idle threads and each keeps four quads, which pay for combining them.
PackedMatrix shape_matrix(int inputs, int outputs) {
  PackedMatrix m{0, quads_of(inputs), quads_of(outputs), 0};
  while (m.slices() < kWarp && 2 * m.lanes() <= kMaxThreads && 8 * m.slices() <= m.input_quads) ++m.log_slices;
  return m;
}

// The latent's own layer stays in float32, since the solver's short steps must change its result.
bool gains_from_fp16(const PackedOp& p) {
  const int depth = p.input_width, width = p.op.width;
  return p.op.input > 0 && lesser(depth, width) >= kPanel && int64_t{depth} * width >= 4096;
}

void lay_out_fp16(PackedOp& p, Layout& layout) {
  const int inputs = take(layout.half_quads, quads_of(p.input_width));
  const int outputs = take(layout.half_quads, quads_of(p.op.width));
  p.half_forward = {0, inputs, outputs, p.input_width, p.op.width};
  if (p.backward.quads()) p.half_backward = {0, outputs, inputs, p.op.width, p.input_width};
  for (HalfMatrix* m : {&p.half_forward, &p.half_backward}) {
    m->fragments = take(layout.half_quads, m->quads());
    layout.half_pitch = greater(layout.half_pitch, m->pitch());
  }
}

// How many weights an operation has outside a matrix.
TX_INLINE int loose_weights(const Op& op) {
  return op.kind == OpKind::kConstant ? op.sites * op.width : has_channel_weights(op.kind) ? op.width : 0;
}

TX_INLINE int biases(const Op& op) { return op.kind == OpKind::kDense || has_channel_weights(op.kind) ? op.width : 0; }

// A matrix whose element (k, j) is data[k * depth_stride + j * width_stride].
struct Source {
  const float* data;
  int depth, width;
  int64_t depth_stride, width_stride;

  __device__ __forceinline__ float cell(int k, int j) const {
    return k < depth && j < width ? data[k * depth_stride + j * width_stride] : 0.0f;
  }

  __device__ __forceinline__ float4 quad(int k, int j) const {
    return make_float4(cell(k, 4 * j), cell(k, 4 * j + 1), cell(k, 4 * j + 2), cell(k, 4 * j + 3));
  }
};

__device__ __forceinline__ void pack_matrix(const Source& source, const PackedMatrix& m, float4* packed) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < m.quads(); i += gridDim.x * blockDim.x) {
    const int line = static_cast<int>(i) / m.lanes(), lane = static_cast<int>(i) % m.lanes();
    const int input_quad = line / 4 * m.slices() + lane % m.slices();
    packed[m.offset + i] = source.quad(4 * input_quad + line % 4, lane / m.slices());
  }
}

__device__ __forceinline__ void pack_vector(const float* data, int count, float4* to) {
  for (int j = blockIdx.x * blockDim.x + threadIdx.x; j < quads_of(count); j += gridDim.x * blockDim.x) {
    to[j] = Source{data, 1, count, 0, 1}.quad(0, j);
  }
}

__global__ void __launch_bounds__(kPackThreads)
    pack_kernel(const float* weight, const float* bias, const __grid_constant__ PackedOp p, int i, float4* packed) {
  if (blockIdx.x == 0 && threadIdx.x == 0) reinterpret_cast<PackedOp*>(packed)[i] = p;
  pack_matrix({weight, p.input_width, p.op.width, 1, p.input_width}, p.forward, packed);
  pack_matrix({weight, p.op.width, p.input_width, p.input_width, 1}, p.backward, packed);
  pack_vector(weight, loose_weights(p.op), packed + p.weight);
  pack_vector(bias, biases(p.op), packed + p.bias);
}

}  // namespace

Layout lay_out(const Program& program) {
  Layout layout{{}, int64_t{program.count} * int{sizeof(PackedOp) / sizeof(float4)}, 0, 0};
  const auto width_of = [&](int operand) { return operand < 0 ? 0 : program.ops[operand].width; };
  for (int i = 0; i < program.count; ++i) {
    PackedOp& p = layout.ops.emplace_back();
    const Op& op = p.op = program.ops[i];
    if (op.kind == OpKind::kSparse || (op.kind == OpKind::kNorm && op.count)) {
      throw std::invalid_argument("the CUDA kernels do no work across sites");
    }
    p.input_width = width_of(op.input), p.factor_width = width_of(op.factor);
    p.team = team_width(quads_of(op.width));
    if (op.kind == OpKind::kDense) {
      p.forward = shape_matrix(p.input_width, op.width);
      if (program.ops[op.input].slots.gradient >= 0) p.backward = shape_matrix(op.width, p.input_width);
      if (gains_from_fp16(p)) lay_out_fp16(p, layout);
    }
    p.forward.offset = take(layout.quads, p.forward.quads());
    p.backward.offset = take(layout.quads, p.backward.quads());
    p.weight = take(layout.quads, quads_of(loose_weights(op)));
    p.bias = take(layout.quads, quads_of(biases(op)));
  }
  return layout;
}

int64_t packed_program_size(const Program& program) { return 4 * lay_out(program).quads; }

int64_t pack_program(const PackParams& params, Launch launch) {
  const Layout layout = lay_out(params.program);
  if (layout.quads > INT32_MAX) throw std::invalid_argument("the CUDA kernels take at most 32 GB of packed weights");
  for (int i = 0; launch.workspace && i < params.program.count; ++i) {
    const PackedOp& p = layout.ops[i];
    const int64_t quads = p.forward.quads() + quads_of(loose_weights(p.op));
    const auto blocks =
        clamp<int64_t>(ceil_div<int64_t>(quads, kPackThreads), 1, 8 * limits(launch.device).multiprocessors);
    start("pack_program", pack_kernel, {static_cast<unsigned>(blocks), kPackThreads}, launch, params.weights[i],
          params.biases[i], p, i, reinterpret_cast<float4*>(params.program.packed));
  }
  return 0;
}

}  // namespace tx::cuda
