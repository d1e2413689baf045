// Where the bottleneck's kernels keep things: packed weights, shared memory and the tape. The host works it all out.
//
// A block takes a tile of sequences through a chunk of time steps at a time. Its buffers have one row for each step of
// each sequence, time-major: row `step * sequences + sequence`.
//
// Every width is padded to a multiple of four, with units whose weights are zero. Such units stay at zero, so the
// products need no edge cases. The four gates of a unit lie side by side: column `4 * unit + gate`.
#pragma once

#include "core/bottleneck.h"
#include "cuda/runtime.cuh"

namespace tx::cuda::bottleneck {

constexpr int kThreads = 256;
// For the launch bounds. Two, so that one block's products fill the gaps in the other's recurrence, which is bound by
// latency. From sm_100 on, the loss would spill under the cap on registers that two blocks impose.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int kResidentBlocks = 1;
#else
constexpr int kResidentBlocks = 2;
#endif
constexpr int kMaxTileSequences = 32;
// Hidden sizes are padded to one of these if they can be; the recurrent weights then stay in registers.
constexpr int kHeldSmall = 32, kHeldMedium = 52, kHeldLarge = 64;

// threadIdx.x, which the empty statement makes new to the compiler at each use. Otherwise it would work out the
// addresses of every phase once, ahead of the chunk loop, and hold them until registers spilled.
__device__ __forceinline__ unsigned thread_index() {
  unsigned index = threadIdx.x;
  asm volatile("" : "+r"(index));
  return index;
}

// A buffer in shared memory. All three count floats.
struct Rows {
  int offset, stride;
  int taped;  // Its place in a chunk's slot of the tape, if the backward pass needs it.

  __device__ __forceinline__ float* operator[](int row) const { return shared_memory() + offset + row * stride; }
  __device__ __forceinline__ Rows from(int row) const { return {offset + row * stride, stride, taped}; }
};

// A row-major matrix among the packed weights. Those of the forward pass have one more row, the bias, and the same
// `offset` in a block's sums of gradients.
struct Matrix {
  int offset, depth, width;

  TX_INLINE int bias() const { return offset + depth * width; }
};

enum Layer { kInput, kRecurrent, kHead, kOutput, kLayers };

struct Network {
  Matrix forward[kLayers], backward[kLayers];
  // `hidden` and `cell` begin with one extra step, the state before the chunk.
  Rows inputs, hidden, cell, gates, units, outputs;
  // The gradients of `gates` and `outputs` replace them in place.
  Rows unit_grads, hidden_grads, input_grads;
  // What passes from chunk to chunk, one row for each sequence: h and c, and in the backward pass their gradients.
  Rows carried_hidden, carried_cell;

  TX_INLINE int hidden_size() const { return forward[kRecurrent].depth; }
};

struct Chunk {
  int sequences, steps;

  __device__ __forceinline__ int rows() const { return sequences * steps; }
};

// The start of a block's shared memory: where the block is, and what it has summed. In registers, these would crowd
// out the recurrent weights.
struct Progress {
  int64_t first_sequence;
  int first_step, chunks;
  Chunk chunk;
  int lengths[kMaxTileSequences];
  float *slot, *sums;  // This chunk's part of the tape, and the block's sums of weight gradients.
  bool fresh;          // The sums that this chunk adds to have not been written yet.
  float nll_weight, kl_weight;
  double nll[kThreads / kWarp], kl[kThreads / kWarp];
};

__device__ __forceinline__ Progress& progress() { return *shared_memory<Progress>(); }

struct Layout {
  Network encoder, decoder;
  int sequences, chunk_steps;  // The most that a tile and a chunk hold.
  int tiles, blocks, shared_bytes;
  int forward_floats, packed_floats, slot_floats;

  Shape shape() const { return {unsigned(blocks), kThreads, shared_bytes}; }
};

// How many blocks of `kernel`, as it was compiled for this device, a multiprocessor has the registers for: one or two.
template <class Kernel>
int resident_blocks(Kernel kernel, int device) {
  constexpr int kRegisterFile = 1 << 16;
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "cudaFuncGetAttributes");
  return 2 * kThreads * attributes.numRegs <= kRegisterFile ? 2 : 1;
}

// For `count` sequences of `steps` steps, and `resident` blocks on each multiprocessor. Throws std::invalid_argument
// unless `bottleneck_fits`.
Layout lay_out(const BottleneckModel& model, int64_t count, int64_t steps, int device, int resident);

}  // namespace tx::cuda::bottleneck
