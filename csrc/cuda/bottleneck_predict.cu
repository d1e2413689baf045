// The encoder runs over the sequences, the decoder over every path of every sequence, and a last launch mixes the
// paths. So the paths of even a single series spread over the GPU.
#include <initializer_list>

#include "core/arena.h"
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
  float* posteriors;  // (batch, steps, 2 latent): the encoder's raw outputs
  float* outputs;     // (batch, paths, steps, decoder.outputs): the decoder's, with probabilities for logits
  StateParams state;

  __device__ __forceinline__ const Network& network() const { return decodes ? layout.decoder : layout.encoder; }

  __device__ __forceinline__ const NetworkSizes& sizes() const {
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
  const float* posterior = pass.posteriors + index * 2 * latent;
  return sample(gaussian(posterior[j], posterior[latent + j]),
                p.noise[(step * p.paths + sequence % p.paths) * latent + j]);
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
  if (step == 0) clear_carried(pass.layout);
  __syncthreads();
}

__device__ __forceinline__ void read_state(const Pass& pass) {
  for_each_state(pass.sizes(), [&](int i, bool is_cell, int unit, int64_t at) {
    carried(pass.network(), i, is_cell, unit) = pass.state.start[at];
  });
}

__device__ __forceinline__ void write_state(const Pass& pass) {
  for_each_state(pass.sizes(), [&](int i, bool is_cell, int unit, int64_t at) {
    pass.state.end[at] = carried(pass.network(), i, is_cell, unit);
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
  const int width = pass.sizes().outputs;
  if (pass.decodes && pass.params.model.categorical) {
    for_each_softmax(net.outputs, width, [&](int row, const Softmax& softmax) {
      for (int j = thread_index() % kWarp; j < width; j += kWarp)
        net.outputs[row][j] = softmax.probability(net.outputs[row][j]);
    });
    __syncthreads();
  }
  for_each_entry(chunk().rows(), width, [&](int row, int j) {
    const int64_t sequence = progress().first_sequence + row % chunk().sequences;
    const int64_t index = sequence * pass.params.steps + progress().first_step + row / chunk().sequences;
    (pass.decodes ? pass.outputs : pass.posteriors)[index * width + j] = net.outputs[row][j];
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
      if (step == 0 && pass.state.start) read_state(pass);
      run_chunk(pass);
    }
    write_state(pass);
  }
}

__global__ void __launch_bounds__(kThreads) mix_paths_kernel(const __grid_constant__ Pass pass) {
  const BottleneckPredictParams& p = pass.params;
  const int targets = p.model.targets();
  const int64_t each = p.steps * targets, at = int64_t{blockIdx.x} * kThreads + thread_index();
  if (at >= p.batch * each) return;
  const int64_t width = p.model.decoder.outputs, path_floats = p.steps * width;
  const float* output = pass.outputs + at / each * p.paths * path_floats + at % each / targets * width + at % targets;
  Mixture<float> mixture{};
#pragma unroll 4
  for (int path = 0; path < p.paths; ++path, output += path_floats) {
    mixture.add(p.model.categorical ? indicator(*output) : Mixture<float>::of(gaussian(*output, output[targets])));
  }
  p.mean[at] = mixture.mean;
  p.std[at] = mixture.std();
}

}  // namespace
}  // namespace bottleneck

int64_t bottleneck_predict(const BottleneckPredictParams& params, Launch launch) {
  using namespace bottleneck;
  const BottleneckModel& model = params.model;
  const int resident = resident_blocks(bottleneck_predict_kernel, launch.device);
  Pass pass{};
  pass.params = params;
  pass.layout = lay_out(model, params.batch, params.steps, launch.device, resident);
  Arena arena(launch.workspace);
  pass.packed = arena.take(pass.layout.packed_floats);
  pass.posteriors = arena.take(params.batch * params.steps * 2 * model.latent());
  pass.outputs = arena.take(params.batch * params.paths * params.steps * model.decoder.outputs);
  if (!launch.workspace) return arena.bytes();

  start("bottleneck_predict", prepare_predict_kernel, kWeightShape, launch, pass);
  for (const bool decodes : {false, true}) {
    pass.decodes = decodes;
    pass.state = decodes ? params.decoder_state : params.encoder_state;
    pass.count = params.batch * (decodes ? params.paths : 1);
    pass.layout = lay_out(model, pass.count, params.steps, launch.device, resident);
    start("bottleneck_predict", bottleneck_predict_kernel, pass.layout.shape(), launch, pass);
  }
  const int64_t blocks = ceil_div<int64_t>(params.batch * params.steps * model.targets(), kThreads);
  start("bottleneck_predict", mix_paths_kernel, {unsigned(blocks), kThreads}, launch, pass);
  return arena.bytes();
}

}  // namespace tx::cuda
