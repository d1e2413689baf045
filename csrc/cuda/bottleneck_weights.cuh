// Between PyTorch's layout of the weights and the kernels'. Both directions are spread over a whole grid.
#pragma once

#include "cuda/bottleneck_layout.cuh"

namespace tx::cuda::bottleneck {

// A grid for these functions: one row of blocks for each layer of each network.
constexpr int kWeightBlocks = 48;
constexpr Shape kWeightShape{{kWeightBlocks, 2 * kLayers}, kThreads};

// The weight at (k, column) of a layer's forward matrix, or its bias if k is negative; null in the padding.
template <class T>
__device__ __forceinline__ T* locate(const NetworkWeights<T>& net, int layer, int k, int column) {
  const auto pick = [&](T* weight, T* bias, int depth, int row, bool real) -> T* {
    if (!real || k >= depth) return nullptr;
    return k < 0 ? bias + row : weight + row * depth + k;
  };
  const int unit = column / 4, gate_row = column % 4 * net.hidden + unit;
  switch (layer) {
    case kInput:
      return pick(net.lstm[0].input_weight, net.lstm[0].input_bias, net.inputs, gate_row, unit < net.hidden);
    case kRecurrent:
      return pick(net.lstm[0].recurrent_weight, net.lstm[0].recurrent_bias, net.hidden, gate_row, unit < net.hidden);
    case kHead:
      return pick(net.head_weight, net.head_bias, net.hidden, column, column < net.head);
    default:
      return pick(net.output_weight, net.output_bias, net.head, column, column < net.outputs);
  }
}

// Calls `body(index, k, column)` for each entry of a forward matrix, with k = -1 for its bias.
template <class Body>
__device__ __forceinline__ void for_each_weight(Matrix matrix, Body body) {
  const int count = (matrix.depth + 1) * matrix.width;
  for (int i = blockIdx.x * kThreads + thread_index(); i < count; i += kWeightBlocks * kThreads) {
    body(i, i / matrix.width < matrix.depth ? i / matrix.width : -1, i % matrix.width);
  }
}

__device__ __forceinline__ void pack_weights(const BottleneckModel& model, const Layout& layout, float* packed) {
  const int layer = blockIdx.y % kLayers;
  const NetworkWeights<const float>& net = blockIdx.y < kLayers ? model.encoder : model.decoder;
  const Network& places = blockIdx.y < kLayers ? layout.encoder : layout.decoder;
  const Matrix forward = places.forward[layer], backward = places.backward[layer];
  for_each_weight(forward, [&](int index, int k, int column) {
    const float* from = locate(net, layer, k, column);
    float value = from ? *from : 0.0f;
    if (k < 0) {
      if (from && layer == kInput) value += *locate(net, kRecurrent, k, column);
      packed[forward.offset + index] = value;
    } else if (layer == kRecurrent) {
      // As `dots` reads them. Forward, thread `column` has the weights from every unit k. Backward, thread 4 k + part
      // has those from k into the gates of units part, part + 4, ...
      const int unit = column / 4;
      packed[forward.offset + 4 * (k / 4 * forward.width + column) + k % 4] = value;
      packed[backward.offset + 4 * (unit / 4 * forward.width + 4 * k + unit % 4) + column % 4] = value;
    } else {
      packed[forward.offset + index] = packed[backward.offset + column * backward.width + k] = value;
    }
  });
}

// Adds up the blocks' sums, in a fixed order, into gradients laid out as PyTorch's weights.
__device__ __forceinline__ void gather_gradients(const NetworkWeights<float>& to, const Layout& layout,
                                                 const float* sums) {
  const int layer = blockIdx.y % kLayers;
  const Network& places = blockIdx.y < kLayers ? layout.encoder : layout.decoder;
  for_each_weight(places.forward[layer], [&](int index, int k, int column) {
    float* gradient = locate(to, layer, k, column);
    if (!gradient) return;
    // The LSTM's two biases have the same gradient, which is summed once.
    const float* first = sums + (layer == kRecurrent && k < 0 ? places.forward[kInput].bias() + column
                                                              : places.forward[layer].offset + index);
    float total = 0.0f;
#pragma unroll 16
    for (int block = 0; block < layout.blocks; ++block) total += __ldg(first + int64_t{block} * layout.forward_floats);
    *gradient = total;
  });
}

}  // namespace tx::cuda::bottleneck
