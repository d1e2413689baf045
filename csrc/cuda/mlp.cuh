// An MLP's forward and backward passes over a tile of rows, by one block.
#pragma once

#include "cuda/product.cuh"
#include "cuda/projection.h"
#include "cuda/team.cuh"

namespace tx::cuda {

// The packed weights start with one of these for each layer, so there is no limit on the depth.
struct PackedLayer {
  PackedMatrix forward, backward;
  int bias;    // In quads, from the start of the packed weights.
  int slopes;  // The quads of all earlier layers' outputs.
  int outputs;
  Activation activation;
  float parameter;
  int scales;  // Where a diagonal layer's weights are, in quads; its matrices are then empty. Otherwise -1.
};

// A block's shared memory: `rows` records, then the packed weights if they fit. A record holds, counting in quads:
// the input, two buffers that the layers write in turn, the hidden layers' slopes, and what the kernel adds.
struct Tile {
  const float4* packed;
  int shared_weights;  // How many quads of `packed` the block keeps in shared memory: all or none.
  int depth, inputs, outputs;
  int rows, stride;
  int even, odd, slopes, extra;  // Where the parts of a record begin.
  int output_team;               // The width of the teams that sum over the outputs.

  template <class T = float>
  __device__ __forceinline__ T* at(int row, int place) const {
    return reinterpret_cast<T*>(shared_memory<float4>() + row * stride + place);
  }

  // Where layer l writes; the input for l = -1.
  __device__ __forceinline__ int output_of(int l) const { return l < 0 ? 0 : l % 2 ? odd : even; }

  // Where layer l's slopes are kept, and later replaced by the gradient for its pre-activations. The last layer's go in
  // the buffer that the forward pass has finished with.
  __device__ __forceinline__ int slopes_of(int l) const {
    return l == depth - 1 ? output_of(depth) : slopes + layer(l).slopes;
  }

  __device__ __forceinline__ const PackedLayer& layer(int l) const {
    return reinterpret_cast<const PackedLayer*>(packed)[l];
  }

  __device__ __forceinline__ const float4* weights() const { return shared_weights ? at<float4>(rows, 0) : packed; }

  // A barrier must follow.
  __device__ __forceinline__ void load_weights() const {
    for (int i = threadIdx.x; i < shared_weights; i += blockDim.x) at<float4>(rows, 0)[i] = packed[i];
  }

  // Fills the inputs from rows [first, first + count) of a matrix, and the rest with zeros. A barrier must follow.
  __device__ __forceinline__ void load_inputs(const float* matrix, int64_t first, int count) const {
    const int width = round_up(inputs, 4);
    for (int cell = threadIdx.x; cell < rows * width; cell += blockDim.x) {
      const int row = cell / width, i = cell % width;
      at(row, 0)[i] = row < count && i < inputs ? matrix[(first + row) * inputs + i] : 0.0f;
    }
  }

  // Output quads [first_quad, first_quad + quads) of layer l, before its activation. A barrier must follow.
  __device__ __forceinline__ void apply_linear(int l, int height, int first_quad, int quads, int to) const {
    multiply({weights(), layer(l).forward, first_quad, quads, output_of(l - 1), to, layer(l).bias, height, stride});
  }

  // Calls `body(row, j, weight)` for each cell of a diagonal layer, padding included. A barrier must follow.
  template <class Body>
  __device__ __forceinline__ void for_each_diagonal(int l, int height, Body body) const {
    const int width = round_up(layer(l).outputs, 4);
    const float* scales = reinterpret_cast<const float*>(weights() + layer(l).scales);
    for (int cell = threadIdx.x; cell < height * width; cell += blockDim.x) {
      body(cell / width, cell % width, scales[cell % width]);
    }
  }

  // A pass of its own spreads the exponentials over all threads, and leaves the products free of the kind.
  template <bool kWithSlopes>
  __device__ __forceinline__ void apply_activation(int l, int height) const {
    const int count = layer(l).outputs, width = round_up(count, 4), values = output_of(l);
    const int to_slopes = kWithSlopes ? slopes_of(l) : 0;
    const float parameter = layer(l).parameter;
    with_activation(layer(l).activation, [&](auto kind) {
      for (int cell = threadIdx.x; cell < height * width; cell += blockDim.x) {
        const int row = cell / width, j = cell % width;
        const Activated<float> a = activate<decltype(kind)::value>(at(row, values)[j], parameter);
        at(row, values)[j] = j < count ? a.value : 0.0f;
        if (kWithSlopes) at(row, to_slopes)[j] = j < count ? a.slope : 0.0f;
      }
    });
  }

  // Runs the first `depth` layers on the first `height` rows, and ends with a barrier if there are any.
  template <bool kWithSlopes>
  __device__ __forceinline__ void forward(int height) const {
    for (int l = 0; l < depth; ++l) {
      if (layer(l).scales < 0) {
        apply_linear(l, height, 0, layer(l).forward.output_quads, output_of(l));
      } else {
        const float* shifts = reinterpret_cast<const float*>(weights() + layer(l).bias);
        for_each_diagonal(l, height, [&](int row, int j, float scale) {
          at(row, output_of(l))[j] = fmaf(scale, at(row, output_of(l - 1))[j], shifts[j]);
        });
      }
      __syncthreads();
      apply_activation<kWithSlopes>(l, height);
      __syncthreads();
    }
  }

  // Takes the gradient in `slopes_of(depth - 1)` back to the input, and ends with a barrier. Each product is multiplied
  // by what its destination holds: a layer's slopes, or for the input, ones that the caller has put there.
  __device__ __forceinline__ void backward(int height) const {
    for (int l = depth - 1; l >= 0; --l) {
      const PackedMatrix matrix = layer(l).backward;
      const int from = slopes_of(l), to = l ? slopes_of(l - 1) : 0;
      if (layer(l).scales < 0) {
        multiply({weights(), matrix, 0, matrix.output_quads, from, to, -1, height, stride});
      } else {
        for_each_diagonal(l, height, [&](int row, int j, float scale) { at(row, to)[j] *= scale * at(row, from)[j]; });
      }
      __syncthreads();
    }
  }
};

// Gives every member the sums over a row's cells, and calls `take(j, gradient)` for each of its predictions.
template <class Take>
__device__ __forceinline__ RowLoss<float> compare(const WarpTeam& team, const Observations& observed, int64_t row,
                                                  const float* predictions, int width, Take take) {
  const float *targets = observed.targets + row * width, *weights = observed.weights_of(row);
  RowLoss<float> own;
  team.each<4>(width, [&](int j) {
    take(j, own.add(observed.loss, predictions[j], __ldg(targets + j), weights ? __ldg(weights + j) : 1.0f));
  });
  return {team.total_of(own.value), team.total_of(own.sensitivity), team.total_of(own.squares)};
}

// What a kernel needs of a tile.
struct TileNeeds {
  const Mlp& mlp;
  int depth;  // How many of the layers `forward` runs.
  bool backward;
  int64_t extra_quads;
};

int64_t row_bytes(const TileNeeds& needs);

struct TilePlan {
  Tile tile;
  Shape shape;  // No more blocks than the device runs at once, so each must loop over the work.
};

// Sizes the tiles so that `rows` rows, at least one, cover the device. A block has no fewer threads than rows.
// Each row can keep `threads_per_row` busy.
TilePlan plan_tiles(const TileNeeds& needs, int64_t rows, int threads_per_row, int device);

}  // namespace tx::cuda
