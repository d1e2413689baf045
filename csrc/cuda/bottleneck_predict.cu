// The encoder runs over the sequences, the decoder over every path of every sequence, and a last launch mixes the
// paths. So the paths of even a single series spread over the GPU.
#include <initializer_list>

#include "core/gaussian.h"
#include "cpu/arena.h"
#include "cuda/bottleneck.h"
#include "cuda/bottleneck_network.cuh"
#include "cuda/bottleneck_weights.cuh"

namespace tx::cuda {
namespace bottleneck {
namespace {

// One network, applied to `count` sequences.
struct Pass {
  BottleneckPredictParams params;
  Layout layout;
  bool decodes;
  int64_t count;
  float* packed;
  float* codes;    // (batch, steps, 2 latent): the encoder's raw outputs
  float* outputs;  // (batch, paths, steps, 2 targets): the decoder's
  const float* state;
  float* next_state;

  __device__ __forceinline__ const Network& network() const { return decodes ? layout.decoder : layout.encoder; }

  __device__ __forceinline__ const GaussianLstm<const float>& sizes() const {
    return decodes ? params.model.decoder : params.model.encoder;
  }
};

__device__ __forceinline__ float input_of(const Pass& pass, int sequence, int64_t step, int j) {
  const BottleneckPredictParams& p = pass.params;
  if (!pass.decodes) {
    return j < p.model.encoder.inputs ? p.x[(sequence * p.steps + step) * p.model.encoder.inputs + j] : 0.0f;
  }
  const int latent = p.model.latent(), sides = p.model.sides();
  const int64_t index = sequence / p.paths * p.steps + step;
  if (j >= latent) return j < latent + sides ? p.side[index * sides + j - latent] : 0.0f;
  const float* code = pass.codes + index * 2 * latent;
  return sample(gaussian(code[j], code[latent + j]), p.noise[(step * p.paths + sequence % p.paths) * latent + j]);
}

__device__ __forceinline__ void start_chunk(const Pass& pass, int tile, int step) {
  __syncthreads();
  if (thread_index() == 0) {
    Progress& at = progress();
    at.first_sequence = int64_t{tile} * pass.layout.sequences;
    at.first_step = step;
    at.chunk = {int(lesser<int64_t>(pass.layout.sequences, pass.count - at.first_sequence)),
                lesser(pass.layout.chunk_steps, int(pass.params.steps) - step)};
  }
  __syncthreads();
}

__device__ __forceinline__ void load_state(const Pass& pass) {
  const Network& net = pass.network();
  const int hidden = pass.sizes().hidden;
  const float* state = pass.state + progress().first_sequence * 2 * hidden;
  for_each_entry(chunk().sequences, net.hidden_size(), [&](int i, int unit) {
    net.carried_hidden[i][unit] = unit < hidden ? state[2 * i * hidden + unit] : 0.0f;
    net.carried_cell[i][unit] = unit < hidden ? state[(2 * i + 1) * hidden + unit] : 0.0f;
  });
}

__device__ __forceinline__ void store_state(const Pass& pass) {
  const Network& net = pass.network();
  const int hidden = pass.sizes().hidden;
  float* state = pass.next_state + progress().first_sequence * 2 * hidden;
  for_each_entry(chunk().sequences, hidden, [&](int i, int unit) {
    state[2 * i * hidden + unit] = net.carried_hidden[i][unit];
    state[(2 * i + 1) * hidden + unit] = net.carried_cell[i][unit];
  });
}

__device__ __forceinline__ void run_chunk(const Pass& pass) {
  const Network& net = pass.network();
  for_each_entry(chunk().rows(), net.forward[kInput].depth, [&](int row, int j) {
    const int sequence = int(progress().first_sequence) + row % chunk().sequences;
    net.inputs[row][j] = inf_to_nan(input_of(pass, sequence, progress().first_step + row / chunk().sequences, j));
  });
  lstm_forward(net, pass.packed);
  head_forward(net, pass.packed);
  const int width = 2 * pass.sizes().outputs;
  for_each_entry(chunk().rows(), width, [&](int row, int j) {
    const int64_t sequence = progress().first_sequence + row % chunk().sequences;
    const int64_t index = sequence * pass.params.steps + progress().first_step + row / chunk().sequences;
    (pass.decodes ? pass.outputs : pass.codes)[index * width + j] = net.outputs[row][j];
  });
}

__global__ void __launch_bounds__(kThreads) prepare_predict_kernel(const __grid_constant__ Pass pass) {
  pack_weights(pass.params.model, pass.layout, pass.packed);
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    bottleneck_predict_kernel(const __grid_constant__ Pass pass) {
#pragma unroll 1
  for (int tile = blockIdx.x; tile < pass.layout.tiles; tile += gridDim.x) {
#pragma unroll 1
    for (int step = 0; step < pass.params.steps; step += pass.layout.chunk_steps) {
      start_chunk(pass, tile, step);
      if (step == 0) load_state(pass);
      run_chunk(pass);
    }
    store_state(pass);
  }
}

__global__ void __launch_bounds__(kThreads) mix_paths_kernel(const __grid_constant__ Pass pass) {
  const BottleneckPredictParams& p = pass.params;
  const int targets = p.model.targets();
  const int64_t each = p.steps * targets, at = int64_t{blockIdx.x} * kThreads + thread_index();
  if (at >= p.batch * each) return;
  const float* first = pass.outputs + 2 * (at / each * p.paths * each + at % each / targets * targets) + at % targets;
  Mixture<float> mixture{};
#pragma unroll 4
  for (int path = 0; path < p.paths; ++path) {
    mixture.add(Mixture<float>::of(gaussian(first[2 * each * path], first[2 * each * path + targets])));
  }
  p.mean[at] = mixture.mean;
  p.std[at] = mixture.std();
}

}  // namespace
}  // namespace bottleneck

int64_t bottleneck_predict(const BottleneckPredictParams& params, Launch launch) {
  using namespace bottleneck;
  const BottleneckModel& model = params.model;
  Pass pass{};
  pass.params = params;
  pass.layout = lay_out(model, params.batch, params.steps, launch.device);
  cpu::Arena arena(launch.workspace);
  pass.packed = arena.take(pass.layout.packed_floats);
  pass.codes = arena.take(params.batch * params.steps * 2 * model.latent());
  pass.outputs = arena.take(params.batch * params.paths * params.steps * 2 * model.targets());
  if (!launch.workspace) return arena.bytes();

  start("bottleneck_predict", prepare_predict_kernel, kWeightShape, launch, pass);
  for (const bool decodes : {false, true}) {
    pass.decodes = decodes;
    pass.state = decodes ? params.decoder_state : params.encoder_state;
    pass.next_state = decodes ? params.next_decoder_state : params.next_encoder_state;
    pass.count = params.batch * (decodes ? params.paths : 1);
    pass.layout = lay_out(model, pass.count, params.steps, launch.device);
    start("bottleneck_predict", bottleneck_predict_kernel, pass.layout.shape(), launch, pass);
  }
  const int64_t blocks = ceil_div<int64_t>(params.batch * params.steps * model.targets(), kThreads);
  start("bottleneck_predict", mix_paths_kernel, {unsigned(blocks), kThreads}, launch, pass);
  return arena.bytes();
}

}  // namespace tx::cuda
