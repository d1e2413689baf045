// The LSTM's step-by-step part, forward and backward, with one barrier for each step.
//
// Four neighbouring lanes serve one hidden unit. For the recurrent product each takes a quarter of the unit's weights;
// for the cell, each takes one of up to four sequences. They meet within their warp.
#pragma once

#include "core/lstm.h"
#include "cuda/bottleneck_products.cuh"

namespace tx::cuda::bottleneck {

constexpr int kGroup = 4;

__device__ __forceinline__ void add_products(float4& total, float4 a, float4 b) {
  total = {fmaf(a.x, b.x, total.x), fmaf(a.y, b.y, total.y), fmaf(a.z, b.z, total.z), fmaf(a.w, b.w, total.w)};
}

__device__ __forceinline__ float sum_of(float4 v) { return (v.x + v.y) + (v.z + v.w); }

// Both kinds of weights below hold `hidden` numbers for each of 4 * hidden threads, as float4 [hidden / 4][thread].
// `dots` multiplies a thread's by the float4s at `first`, `first + kSpacing`, ... in each of `count` rows.

template <int kHidden>
class HeldWeights {
 public:
  __device__ __forceinline__ explicit HeldWeights(const float* weights) {
    const int thread = lesser<int>(thread_index(), 4 * kHidden - 1);
#pragma unroll
    for (int i = 0; i < kHidden / 4; ++i) quads_[i] = read_only_quad(weights + 4 * (i * 4 * kHidden + thread));
  }

  __device__ __forceinline__ int threads() const { return 4 * kHidden; }

  template <int kSpacing>
  __device__ __forceinline__ void dots(int, float* first, int stride, int count, float (&results)[kGroup]) const {
#pragma unroll
    for (int row = 0; row < kGroup; ++row) {
      if (row >= count) break;
      float4 total{};
#pragma unroll
      for (int i = 0; i < kHidden / 4; ++i) add_products(total, quads_[i], quad(first + row * stride + i * kSpacing));
      results[row] = sum_of(total);
    }
  }

 private:
  float4 quads_[kHidden / 4];
};

class StreamedWeights {
 public:
  __device__ __forceinline__ StreamedWeights(const float* weights, int hidden) : weights_(weights), hidden_(hidden) {}

  __device__ __forceinline__ int threads() const { return 4 * hidden_; }

  template <int kSpacing>
  __device__ __forceinline__ void dots(int thread, float* first, int stride, int count,
                                       float (&results)[kGroup]) const {
    float4 total[kGroup] = {};
#pragma unroll 4
    for (int i = 0; i < hidden_ / 4; ++i) {
      const float4 weights = read_only_quad(weights_ + 4 * (i * threads() + thread));
#pragma unroll
      for (int row = 0; row < kGroup; ++row) {
        if (row < count) add_products(total[row], weights, quad(first + row * stride + i * kSpacing));
      }
    }
#pragma unroll
    for (int row = 0; row < kGroup; ++row) results[row] = sum_of(total[row]);
  }

 private:
  const float* weights_;
  int hidden_;
};

template <class Body>
__device__ __forceinline__ void with_weights(const float* weights, int hidden, Body body) {
  switch (hidden) {
    case kHeldSmall:
      return body(HeldWeights<kHeldSmall>(weights));
    case kHeldMedium:
      return body(HeldWeights<kHeldMedium>(weights));
    case kHeldLarge:
      return body(HeldWeights<kHeldLarge>(weights));
    default:
      return body(StreamedWeights(weights, hidden));
  }
}

// Calls `body(thread, the lanes of its warp that do too, first sequence, count)` for each group of sequences.
template <class Body>
__device__ __forceinline__ void for_each_group(int threads, int sequences, Body body) {
  static_assert(4 * kHeldLarge <= kThreads, "a thread can hold only its own weights");
#pragma unroll 1
  for (int thread = thread_index(); thread < threads; thread += kThreads) {
    const unsigned lanes = kWholeWarp >> greater(thread / kWarp * kWarp + kWarp - threads, 0);
#pragma unroll 1
    for (int first = 0; first < sequences; first += kGroup)
      body(thread, lanes, first, lesser(kGroup, sequences - first));
  }
}

__device__ __forceinline__ Gates<float> gates_at(float* at) {
  const float4 v = quad(at);
  return {v.x, v.y, v.z, v.w};
}

// Takes `gates` holding the inputs' share. Leaves them activated, and `hidden` and `cell` filled in.
template <class Weights>
__device__ __forceinline__ void recur(const Network& net, Chunk chunk, const Weights& weights) {
#pragma unroll 1
  for (int step_row = 0; step_row < chunk.rows(); step_row += chunk.sequences) {
    for_each_group(weights.threads(), chunk.sequences, [&](int thread, unsigned lanes, int first, int count) {
      const int unit = thread / 4, part = thread % 4, first_row = step_row + first;
      float products[kGroup] = {};
      weights.template dots<4>(thread, net.hidden[first_row], net.hidden.stride, count, products);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        if (i >= count) break;
        float& gate = net.gates[first_row + i][thread];
        gate = squash(gate + products[i], gate_gain(part));
      }
      __syncwarp(lanes);
      if (part >= count) return;
      const int row = first_row + part;
      const Gates<float> gates = gates_at(net.gates[row] + 4 * unit);
      const float cell = next_cell(gates, net.cell[row][unit]);
      net.cell[row + chunk.sequences][unit] = cell;
      net.hidden[row + chunk.sequences][unit] = gates.output * squash_cell(cell);
    });
    __syncthreads();
  }
}

// Replaces `gates` by their gradients. A last round, for the step before the chunk, only fills `carried_hidden`.
template <class Weights>
__device__ __forceinline__ void recur_back(const Network& net, Chunk chunk, const Weights& weights) {
#pragma unroll 1
  for (int later_row = chunk.rows(); later_row >= 0; later_row -= chunk.sequences) {
    for_each_group(weights.threads(), chunk.sequences, [&](int thread, unsigned lanes, int first, int count) {
      const int unit = thread / 4, part = thread % 4, sequence = first + part;
      float from_later = 0.0f;
      if (later_row < chunk.rows()) {
        float products[kGroup] = {};
        weights.template dots<16>(thread, net.gates[later_row + first] + 4 * part, net.gates.stride, count, products);
        // A transposing reduction: lane `part` ends with the four lanes' total for its own sequence.
        const bool high = part & 2, odd = part & 1;
        const float a =
            (high ? products[2] : products[0]) + __shfl_xor_sync(lanes, high ? products[0] : products[2], 2);
        const float b =
            (high ? products[3] : products[1]) + __shfl_xor_sync(lanes, high ? products[1] : products[3], 2);
        from_later = (odd ? b : a) + __shfl_xor_sync(lanes, odd ? a : b, 1);
      } else if (part < count) {
        from_later = net.carried_hidden[sequence][unit];
      }
      if (part >= count) return;
      if (later_row == 0) {
        net.carried_hidden[sequence][unit] = from_later;
        return;
      }
      const int row = later_row - chunk.sequences + sequence;
      const Gates<float> grad = cell_backward(
          gates_at(net.gates[row] + 4 * unit), net.cell[row][unit], squash_cell(net.cell[row + chunk.sequences][unit]),
          net.hidden_grads[row][unit] + from_later, net.carried_cell[sequence][unit]);
      quad(net.gates[row] + 4 * unit) = {grad.input, grad.forget, grad.candidate, grad.output};
    });
    __syncthreads();
  }
}

}  // namespace tx::cuda::bottleneck
