// The encoder or the decoder on one chunk, by the whole block.
#pragma once

#include "core/categorical.h"
#include "cuda/bottleneck_recurrence.cuh"

namespace tx::cuda::bottleneck {

__device__ __forceinline__ Chunk chunk() { return progress().chunk; }

// Calls `body(row, column)` for each entry, spread over the block.
template <class Body>
__device__ __forceinline__ void for_each_entry(int rows, int width, Body body) {
#pragma unroll 1
  for (int entry = thread_index(); entry < rows * width; entry += kThreads) body(entry / width, entry % width);
}

__device__ __forceinline__ void copy_rows(Rows to, Rows from, int rows) {
  copy_quads(to[0], from[0], rows * to.stride);
}

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

// Calls `body(row, softmax of its outputs)` for each row of the chunk, by a whole warp.
template <class Body>
__device__ __forceinline__ void for_each_softmax(Rows logits, int classes, Body body) {
  const int lane = thread_index() % kWarp;
#pragma unroll 1
  for (int row = thread_index() / kWarp; row < chunk().rows(); row += kThreads / kWarp) {
    Softmax softmax{-INFINITY, 0.0f};
#pragma unroll 1
    for (int j = lane; j < classes; j += kWarp) softmax.largest = greater(softmax.largest, logits[row][j]);
#pragma unroll
    for (int distance = kWarp / 2; distance > 0; distance /= 2) {
      softmax.largest = greater(softmax.largest, __shfl_xor_sync(kWholeWarp, softmax.largest, distance));
    }
#pragma unroll 1
    for (int j = lane; j < classes; j += kWarp) softmax.total += softmax.unnormalized(logits[row][j]);
    softmax.total = warp_sum(softmax.total);
    body(row, softmax);
  }
}

// Calls `body(sequence of the tile, is c rather than h, unit, index in the caller's state)` for the tile's state.
template <class Body>
__device__ __forceinline__ void for_each_state(const NetworkSizes& sizes, Body body) {
  for_each_entry(2 * chunk().sequences, sizes.hidden, [&](int row, int unit) {
    body(row / 2, row % 2 == 1, unit, sizes.state_offset(progress().first_sequence, 0) + row * sizes.hidden + unit);
  });
}

__device__ __forceinline__ float& carried(const Network& net, int sequence, bool is_cell, int unit) {
  return (is_cell ? net.carried_cell : net.carried_hidden)[sequence][unit];
}

// Of both networks, padding included.
__device__ __forceinline__ void clear_carried(const Layout& layout) {
  // The four buffers are consecutive.
  const int floats = 2 * layout.sequences * (layout.encoder.carried_cell.stride + layout.decoder.carried_cell.stride);
#pragma unroll 1
  for (int i = thread_index(); i < floats; i += kThreads) layout.encoder.carried_hidden[0][i] = 0.0f;
}

// Each pass below has a barrier before it reads what its caller wrote, and another after it has written its results.

// From `inputs` and the carried state, which it moves on, to `gates`, `hidden` and `cell`.
__device__ __forceinline__ void lstm_forward(const Network& net, const float* packed) {
  __syncthreads();
  copy_rows(net.hidden, net.carried_hidden, chunk().sequences);
  copy_rows(net.cell, net.carried_cell, chunk().sequences);
  multiply(chunk().rows(), net.inputs, packed, net.forward[kInput], true, StoreIn{net.gates});
  __syncthreads();
  with_weights(packed + net.forward[kRecurrent].offset, net.hidden_size(),
               [&](const auto& weights) { recur(net, chunk(), weights); });
  copy_rows(net.carried_hidden, net.hidden.from(chunk().rows()), chunk().sequences);
  copy_rows(net.carried_cell, net.cell.from(chunk().rows()), chunk().sequences);
}

// From `hidden` to `outputs`. It overwrites `gates`.
__device__ __forceinline__ void head_forward(const Network& net, const float* packed) {
  __syncthreads();
  multiply(chunk().rows(), net.hidden.from(chunk().sequences), packed, net.forward[kHead], true,
           [&](int row, int column, float4 v) {
             quad(net.units[row] + column) = {greater(v.x, 0.0f), greater(v.y, 0.0f), greater(v.z, 0.0f),
                                              greater(v.w, 0.0f)};
           });
  __syncthreads();
  multiply(chunk().rows(), net.units, packed, net.forward[kOutput], true, StoreIn{net.outputs});
  __syncthreads();
}

// From the gradients in `outputs` to `hidden_grads`.
__device__ __forceinline__ void head_backward(const Network& net, const float* packed) {
  __syncthreads();
  multiply(chunk().rows(), net.outputs, packed, net.backward[kOutput], false, [&](int row, int column, float4 v) {
    const float4 unit = quad(net.units[row] + column);
    quad(net.unit_grads[row] + column) = {unit.x <= 0.0f ? 0.0f : v.x, unit.y <= 0.0f ? 0.0f : v.y,
                                          unit.z <= 0.0f ? 0.0f : v.z, unit.w <= 0.0f ? 0.0f : v.w};
  });
  add_outer_products(chunk().rows(), net.units, net.outputs, net.forward[kOutput]);
  add_column_sums(chunk().rows(), net.outputs, net.forward[kOutput]);
  __syncthreads();
  multiply(chunk().rows(), net.unit_grads, packed, net.backward[kHead], false, StoreIn{net.hidden_grads});
  add_outer_products(chunk().rows(), net.hidden.from(chunk().sequences), net.unit_grads, net.forward[kHead]);
  add_column_sums(chunk().rows(), net.unit_grads, net.forward[kHead]);
  __syncthreads();
}

// From `hidden_grads` to `input_grads`, if those are wanted. A tile's chunks must come last first.
__device__ __forceinline__ void lstm_backward(const Network& net, const float* packed, bool of_inputs) {
  __syncthreads();
  with_weights(packed + net.backward[kRecurrent].offset, net.hidden_size(),
               [&](const auto& weights) { recur_back(net, chunk(), weights); });
  if (of_inputs) multiply(chunk().rows(), net.gates, packed, net.backward[kInput], false, StoreIn{net.input_grads});
  add_outer_products(chunk().rows(), net.inputs, net.gates, net.forward[kInput]);
  add_outer_products(chunk().rows(), net.hidden, net.gates, net.forward[kRecurrent]);
  add_column_sums(chunk().rows(), net.gates, net.forward[kInput]);
  __syncthreads();
}

}  // namespace tx::cuda::bottleneck
