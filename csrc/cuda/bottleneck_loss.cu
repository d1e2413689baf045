// One launch takes each tile of sequences through encoder, sample, decoder, both loss terms and the whole backward
// pass. A small launch before it packs the weights, and one after it adds up the blocks' results.
#include "core/arena.h"
#include "cuda/bottleneck.h"
#include "cuda/bottleneck_network.cuh"
#include "cuda/bottleneck_weights.cuh"

namespace tx::cuda {
namespace bottleneck {
namespace {

constexpr int kCounters = kWeightBlocks * 2 * kLayers;

struct LossJob {
  BottleneckLossParams params;
  Layout layout;
  int64_t tape_floats;  // For each block.
  float* packed;
  int64_t* kept;  // (kCounters): shares of the number of kept steps
  double* terms;  // (blocks, 2): sums of nll and kl
  float* sums;    // (blocks, forward_floats)
  float* tape;    // (blocks, chunks, slot_floats); null if there is no backward pass
};

// By a whole warp.
template <class T>
__device__ __forceinline__ T strided_sum(const T* values, int count, int stride) {
  T total = 0;
  for (int i = thread_index() % kWarp; i < count; i += kWarp) total += values[i * stride];
  return warp_sum(total);
}

// One step of one sequence.
struct Site {
  int64_t index;  // In the (batch, steps) arrays.
  bool live;      // False in the padding, where the inputs are not read.
  bool kept;
};

__device__ __forceinline__ void add_by_warp(double* totals, float value) {
  value = warp_sum(value);
  if (thread_index() % kWarp == 0) totals[thread_index() / kWarp] += value;
}

__device__ __forceinline__ Site site_of(const LossJob& job, int row) {
  const Progress& at = progress();
  const int i = row % at.chunk.sequences, step = at.first_step + row / at.chunk.sequences;
  const int64_t sequence = at.first_sequence + i;
  return {sequence * job.params.steps + step, step < at.lengths[i], job.params.keeps(sequence, step)};
}

// Calls `body(row, column, site)` for each entry of the chunk.
template <class Body>
__device__ __forceinline__ void for_each_site(const LossJob& job, int width, Body body) {
  for_each_entry(chunk().rows(), width, [&](int row, int column) { body(row, column, site_of(job, row)); });
}

__device__ __forceinline__ float noise_at(const BottleneckLossParams& p, Site site, int j) {
  return site.live ? p.noise[site.index * p.model.latent() + j] : 0.0f;
}

// One past the last step that the mask keeps; by a whole warp.
__device__ __forceinline__ int length_of(const BottleneckLossParams& p, int64_t sequence) {
  for (int end = int(p.steps); end > 0; end -= kWarp) {
    const int step = end - 1 - int(thread_index() % kWarp);
    const unsigned kept = __ballot_sync(kWholeWarp, step >= 0 && p.keeps(sequence, step));
    if (kept) return end - __popc((kept - 1) & ~kept);  // Less the lanes below the first that is set.
  }
  return 0;
}

__device__ __forceinline__ void start_tile(const LossJob& job, int tile) {
  const int64_t first = int64_t{tile} * job.layout.sequences;
  const int sequences = int(lesser<int64_t>(job.layout.sequences, job.params.batch - first));
  __syncthreads();
#pragma unroll 1
  for (int i = thread_index() / kWarp; i < sequences; i += kThreads / kWarp) {
    const int length = length_of(job.params, first + i);
    if (thread_index() % kWarp == 0) progress().lengths[i] = length;
  }
  __syncthreads();
  if (thread_index() == 0) {
    int longest = 1;  // Even a tile of padding runs a chunk, so that the block always writes its sums.
    for (int i = 0; i < sequences; ++i) longest = greater(longest, progress().lengths[i]);
    progress().first_sequence = first;
    progress().chunk.sequences = sequences;
    progress().chunks = ceil_div(longest, job.layout.chunk_steps);
  }
  __syncthreads();
}

// `turn` counts the chunks of the forward pass, and then those of the backward pass, which takes them last first.
__device__ __forceinline__ void start_chunk(const LossJob& job, int turn) {
  const Layout& layout = job.layout;
  Progress& at = progress();
  const bool first = turn == 0 || turn == at.chunks;
  __syncthreads();
  if (thread_index() == 0) {
    const int index = turn < at.chunks ? turn : 2 * at.chunks - 1 - turn;
    at.first_step = index * layout.chunk_steps;
    at.chunk.steps = lesser(layout.chunk_steps, int(job.params.steps) - at.first_step);
    at.fresh = first && at.first_sequence == int64_t{blockIdx.x} * layout.sequences;
    if (job.tape) at.slot = job.tape + blockIdx.x * job.tape_floats + int64_t{index} * layout.slot_floats;
  }
  if (first) clear_carried(job.layout);
  __syncthreads();
}

enum Direction { kSave, kRestore };

template <Direction kDirection>
__device__ __forceinline__ void tape(Rows buffer, int extra_steps = 0) {
  float* slot = progress().slot + buffer.taped;
  copy_quads(kDirection == kSave ? slot : buffer[0], kDirection == kSave ? buffer[0] : slot,
             (chunk().steps + extra_steps) * chunk().sequences * buffer.stride);
}

template <Direction kDirection>
__device__ __forceinline__ void tape_states(const Network& net) {
  tape<kDirection>(net.inputs);
  tape<kDirection>(net.hidden, 1);
  tape<kDirection>(net.cell, 1);
}

__device__ __forceinline__ void read_x(const LossJob& job) {
  const float* x = job.params.x;
  const int width = job.params.model.encoder.inputs;
  const Rows inputs = job.layout.encoder.inputs;
  for_each_site(job, round_up(width, 4), [&](int row, int j, Site site) {
    inputs[row][j] = site.live && j < width ? inf_to_nan(x[site.index * width + j]) : 0.0f;
  });
}

__device__ __forceinline__ void scatter(const LossJob& job, const Rows from, int column, int width, float* to) {
  if (!to) return;
  for_each_site(job, width, [&](int row, int j, Site site) { to[site.index * width + j] = from[row][column + j]; });
}

__device__ __forceinline__ void sample_code(const LossJob& job) {
  const BottleneckLossParams& p = job.params;
  const int latent = p.model.latent(), sides = p.model.sides();
  const Rows code = job.layout.encoder.outputs, inputs = job.layout.decoder.inputs;
  float kl = 0.0f;
  for_each_site(job, round_up(latent + sides, 4), [&](int row, int j, Site site) {
    float input = 0.0f;
    if (j < latent) {
      const Gaussian<float> z = gaussian(code[row][j], code[row][latent + j]);
      input = sample(z, noise_at(job.params, site, j));
      if (site.kept) kl += kl_term(z);
    } else if (site.live && j < latent + sides) {
      input = p.side[site.index * sides + j - latent];
    }
    inputs[row][j] = inf_to_nan(input);
  });
  add_by_warp(progress().kl, kl);
}

__device__ __forceinline__ void sample_code_backward(const LossJob& job) {
  const int latent = job.params.model.latent();
  const Rows code = job.layout.encoder.outputs, sample_grads = job.layout.decoder.input_grads;
  for_each_site(job, latent, [&](int row, int j, Site site) {
    const GaussianGrad<float> grad =
        code_grad(gaussian(code[row][j], code[row][latent + j]), noise_at(job.params, site, j), sample_grads[row][j],
                  site.kept ? progress().kl_weight : 0.0f);
    code[row][j] = grad.mean;
    code[row][latent + j] = grad.raw_std;
  });
}

__device__ __forceinline__ void score_targets(const LossJob& job) {
  const BottleneckLossParams& p = job.params;
  const int targets = p.model.targets();
  const Rows outputs = job.layout.decoder.outputs;
  float nll = 0.0f;
  for_each_site(job, targets, [&](int row, int j, Site site) {
    const float target = site.kept ? p.y[site.index * targets + j] : NAN;
    const Likelihood<float> term =
        likelihood(gaussian(outputs[row][j], outputs[row][targets + j]), target, progress().nll_weight);
    nll += term.nll;
    outputs[row][j] = term.grad.mean;
    outputs[row][targets + j] = term.grad.raw_std;
    if (p.y_grad) p.y_grad[site.index * targets + j] = -term.grad.mean;
  });
  add_by_warp(progress().nll, nll);
}

__device__ __forceinline__ void score_labels(const LossJob& job) {
  const int classes = job.params.model.targets(), lane = thread_index() % kWarp;
  const Rows logits = job.layout.decoder.outputs;
  for_each_softmax(logits, classes, [&](int row, const Softmax& softmax) {
    const Site site = site_of(job, row);
    const Label label(site.kept ? job.params.labels[site.index] : kMissingLabel, classes);
    if (lane == 0) progress().nll[thread_index() / kWarp] += label.nll(softmax, logits[row]);
    __syncwarp();
#pragma unroll 1
    for (int j = lane; j < classes; j += kWarp) {
      logits[row][j] = label.grad(softmax.probability(logits[row][j]), j, progress().nll_weight);
    }
  });
}

// A sequence that is all padding hands its state on, and a NaN in it must not reach the gradients.
__device__ __forceinline__ void read_state(const Network& net, const NetworkSizes& sizes, const StateParams& state) {
  for_each_state(sizes, [&](int i, bool is_cell, int unit, int64_t at) {
    const float value = state.start ? state.start[at] : 0.0f;
    (progress().lengths[i] > 0 ? carried(net, i, is_cell, unit) : state.end[at]) = value;
  });
}

// Of the sequences that end in this chunk.
__device__ __forceinline__ void write_last_states(const Network& net, const NetworkSizes& sizes, float* end) {
  for_each_state(sizes, [&](int i, bool is_cell, int unit, int64_t at) {
    const int steps = progress().lengths[i] - progress().first_step;
    if (steps < 1 || steps > chunk().steps) return;
    end[at] = (is_cell ? net.cell : net.hidden)[steps * chunk().sequences + i][unit];
  });
}

// In both passes the two networks go through the same instructions, which halves the kernel's size.
__device__ __forceinline__ void chunk_forward(const LossJob& job) {
#pragma unroll 1
  for (int decodes = 0; decodes < 2; ++decodes) {
    const Network& net = decodes ? job.layout.decoder : job.layout.encoder;
    const NetworkSizes& sizes = decodes ? job.params.model.decoder : job.params.model.encoder;
    const StateParams& state = decodes ? job.params.decoder_state : job.params.encoder_state;
    if (progress().first_step == 0) read_state(net, sizes, state);
    decodes ? sample_code(job) : read_x(job);
    lstm_forward(net, job.packed);
    write_last_states(net, sizes, state.end);
    if (job.tape) {
      tape_states<kSave>(net);
      tape<kSave>(net.gates);
    }
    head_forward(net, job.packed);
    if (job.tape && !decodes) {
      tape<kSave>(net.units);
      tape<kSave>(net.outputs);
    }
  }
  job.params.model.categorical ? score_labels(job) : score_targets(job);
  if (!job.tape) return;
  // This head's backward pass needs nothing from later steps, so its activations never reach the tape.
  head_backward(job.layout.decoder, job.packed);
  tape<kSave>(job.layout.decoder.hidden_grads);
}

__device__ __forceinline__ void chunk_backward(const LossJob& job) {
  const BottleneckModel& model = job.params.model;
#pragma unroll 1
  for (int decodes = 1; decodes >= 0; --decodes) {
    const Network& net = decodes ? job.layout.decoder : job.layout.encoder;
    tape_states<kRestore>(net);
    if (decodes) {
      tape<kRestore>(net.hidden_grads);
    } else {
      tape<kRestore>(net.units);
      tape<kRestore>(net.outputs);
      __syncthreads();
      sample_code_backward(job);
      head_backward(job.layout.encoder, job.packed);
    }
    tape<kRestore>(net.gates);
    lstm_backward(net, job.packed, decodes || job.params.x_grad);
    scatter(job, net.input_grads, decodes ? model.latent() : 0, decodes ? model.sides() : model.encoder.inputs,
            decodes ? job.params.side_grad : job.params.x_grad);
    float* state_grad = (decodes ? job.params.decoder_state : job.params.encoder_state).start_grad;
    if (!state_grad || progress().first_step > 0) continue;
    for_each_state(decodes ? model.decoder : model.encoder,
                   [&](int i, bool is_cell, int unit, int64_t at) { state_grad[at] = carried(net, i, is_cell, unit); });
  }
}

__global__ void __launch_bounds__(kThreads) prepare_loss_kernel(const __grid_constant__ LossJob job) {
  pack_weights(job.params.model, job.layout, job.packed);
  const int counter = blockIdx.y * kWeightBlocks + blockIdx.x;
  const int64_t sites = job.params.batch * job.params.steps;
  int64_t kept = !job.params.mask && counter == 0 ? sites : 0;
  for (int64_t first = counter * kThreads; job.params.mask && first < sites; first += kCounters * kThreads) {
    kept += __syncthreads_count(first + thread_index() < sites && job.params.mask[first + thread_index()]);
  }
  if (thread_index() == 0) job.kept[counter] = kept;
}

__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    bottleneck_loss_kernel(const __grid_constant__ LossJob job) {
  if (thread_index() < kWarp) {
    const float count = float(greater<int64_t>(strided_sum(job.kept, kCounters, 1), 1));
    if (thread_index() < kThreads / kWarp) progress().nll[thread_index()] = progress().kl[thread_index()] = 0.0;
    if (thread_index() == 0) {
      if (job.sums) progress().sums = job.sums + int64_t{blockIdx.x} * job.layout.forward_floats;
      progress().nll_weight = job.params.nll_weight() / count;
      progress().kl_weight = job.params.kl_weight() / count;
    }
  }
#pragma unroll 1
  for (int tile = blockIdx.x; tile < job.layout.tiles; tile += gridDim.x) {
    start_tile(job, tile);
#pragma unroll 1
    for (int turn = 0; turn < (job.tape ? 2 : 1) * progress().chunks; ++turn) {
      start_chunk(job, turn);
      turn < progress().chunks ? chunk_forward(job) : chunk_backward(job);
    }
  }
  __syncthreads();
  if (thread_index() < kWarp) {
    const double nll = strided_sum(progress().nll, kThreads / kWarp, 1),
                 kl = strided_sum(progress().kl, kThreads / kWarp, 1);
    if (thread_index() < 2) job.terms[2 * blockIdx.x + thread_index()] = thread_index() == 0 ? nll : kl;
  }
}

__global__ void __launch_bounds__(kThreads) finish_loss_kernel(const __grid_constant__ LossJob job) {
  if (job.params.has_backward()) {
    gather_gradients(blockIdx.y < kLayers ? job.params.encoder_grads : job.params.decoder_grads, job.layout, job.sums);
  }
  if (blockIdx.x + 1 < gridDim.x || blockIdx.y > 0 || thread_index() >= kWarp) return;
  const double nll = strided_sum(job.terms, job.layout.blocks, 2),
               kl = strided_sum(job.terms + 1, job.layout.blocks, 2);
  const int64_t kept = strided_sum(job.kept, kCounters, 1);
  if (thread_index() == 0) job.params.report(nll, kl, kept);
}

// Chunks that are all padding are skipped, so nothing else writes their gradients.
void clear_input_grads(const BottleneckLossParams& p, const Launch& launch) {
  const int64_t column_bytes = p.batch * p.steps * sizeof(float);
  if (p.x_grad) clear(p.x_grad, column_bytes * p.model.encoder.inputs, launch);
  if (p.y_grad) clear(p.y_grad, column_bytes * p.model.targets(), launch);
  if (p.side_grad) clear(p.side_grad, column_bytes * p.model.sides(), launch);
}

}  // namespace
}  // namespace bottleneck

int64_t bottleneck_loss(const BottleneckLossParams& params, Launch launch) {
  using namespace bottleneck;
  LossJob job{};
  job.params = params;
  job.layout = lay_out(params.model, params.batch, params.steps, launch.device,
                       resident_blocks(bottleneck_loss_kernel, launch.device));
  const Layout& layout = job.layout;
  Arena arena(launch.workspace);
  job.packed = arena.take(layout.packed_floats);
  job.kept = arena.take<int64_t>(kCounters);
  job.terms = arena.take<double>(2 * layout.blocks);
  if (params.has_backward()) {
    job.tape_floats = ceil_div<int64_t>(params.steps, layout.chunk_steps) * layout.slot_floats;
    job.sums = arena.take(int64_t{layout.blocks} * layout.forward_floats);
    job.tape = arena.take(layout.blocks * job.tape_floats);
  }
  if (!launch.workspace) return arena.bytes();

  if (params.mask) clear_input_grads(params, launch);
  start("bottleneck_loss", prepare_loss_kernel, kWeightShape, launch, job);
  if (layout.blocks > 0) start("bottleneck_loss", bottleneck_loss_kernel, layout.shape(), launch, job);
  start("bottleneck_loss", finish_loss_kernel, kWeightShape, launch, job);
  return arena.bytes();
}

}  // namespace tx::cuda
