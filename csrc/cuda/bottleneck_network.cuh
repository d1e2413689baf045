// The encoder or the decoder on one chunk, by the whole block.
#pragma once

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
