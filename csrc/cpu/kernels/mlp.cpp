#include "cpu/mlp.h"

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

void apply_activation(const Layer& layer, float* values, float* slopes, int64_t count) {
  const float parameter = layer.parameter;
  with_activation(layer.activation, [=](auto kind) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const Activated<Vec> a = activate<decltype(kind)::value>(load(values + i), parameter);
      store(values + i, a.value);
      if (slopes) store(slopes + i, a.slope);
    }
  });
}

// to = shifts + scales * from, for each of `rows` padded rows. `shifts` may be null.
void multiply_diagonal(int rows, int width, const float* from, const float* scales, const float* shifts, float* to) {
  for (int r = 0; r < rows; ++r, from += width, to += width) {
    for (int j = 0; j < width; j += kLanes) {
      store(to + j, multiply_add(load(scales + j), load(from + j), shifts ? load(shifts + j) : Vec{}));
    }
  }
}

// Lays out the next layer of `mlp.quantized`.
QuantizedLayer take_quantized_layer(Arena& arena, const Layer& layer) {
  if (layer.diagonal || !is_worth_quantizing(layer.inputs, layer.outputs)) return {};
  return {take_quantized(arena, layer.inputs, layer.outputs), take_quantized(arena, layer.outputs, layer.inputs)};
}

}  // namespace

MlpTile::MlpTile(const Mlp& mlp, int depth, int capacity, bool with_backward, Arena& arena)
    : layers_(mlp.layers),
      depth_(depth),
      input_stride_(padded(mlp.layers[0].inputs)),
      output_stride_(depth ? padded(mlp.layers[depth - 1].outputs) : input_stride_),
      packed_(arena.take<PackedLayer>(depth)),
      quantized_(arena.take<QuantizedLayer>(depth)),
      slopes_(arena.take<float*>(depth)) {
  Arena weights(mlp.packed), integers(mlp.quantized);
  int widest[2] = {input_stride_, 0};
  for (int l = 0; l < depth; ++l) {
    const int width = padded(layers_[l].outputs);
    widest[(l + 1) % 2] = greater(widest[(l + 1) % 2], width);
    const bool has_slopes = with_backward && layers_[l].activation != Activation::kIdentity;
    float* slopes = has_slopes ? arena.take(int64_t{capacity} * width) : nullptr;
    if (!packed_) continue;  // The arena is only counting.
    packed_[l] = take_layer(weights, mlp, layers_[l]);
    quantized_[l] = take_quantized_layer(integers, layers_[l]);
    slopes_[l] = slopes;
  }
  for (int i = 0; i < 2; ++i) buffers_[i] = arena.take(int64_t{capacity} * widest[i]);
}

void MlpTile::forward(int rows) {
  for (int l = 0; l < depth_; ++l) {
    const Layer& layer = layers_[l];
    float *in = buffers_[l % 2], *out = buffers_[(l + 1) % 2];
    const int width = padded(layer.outputs);
    if (layer.diagonal) {
      multiply_diagonal(rows, width, in, packed_[l].forward, packed_[l].bias, out);
    } else if (quantized_[l].forward.words) {
      multiply(rows, in, quantized_[l].forward, packed_[l].bias, out);
    } else {
      multiply(rows, in, padded(layer.inputs), {packed_[l].forward, layer.inputs, layer.outputs}, packed_[l].bias, 0,
               out, width);
    }
    if (layer.activation != Activation::kIdentity) apply_activation(layer, out, slopes_[l], int64_t{rows} * width);
  }
}

void MlpTile::backward(int rows) {
  for (int l = depth_ - 1; l >= 0; --l) {
    const Layer& layer = layers_[l];
    float *in = buffers_[l % 2], *out = buffers_[(l + 1) % 2];
    const int width = padded(layer.outputs);
    if (const float* slopes = slopes_[l]) {
      for (int64_t i = 0; i < int64_t{rows} * width; i += kLanes) store(out + i, load(out + i) * load(slopes + i));
    }
    if (layer.diagonal) {
      multiply_diagonal(rows, width, out, packed_[l].forward, nullptr, in);
    } else if (quantized_[l].backward.words) {
      multiply(rows, out, quantized_[l].backward, nullptr, in);
    } else {
      multiply(rows, out, width, {packed_[l].backward, layer.outputs, layer.inputs}, nullptr, 0, in,
               padded(layer.inputs));
    }
  }
}

}  // namespace TX_ISA

template <>
int64_t packed_mlp_size<kIsa>(const Mlp& mlp) {
  Arena counter;
  for (int l = 0; l < mlp.depth; ++l) take_layer(counter, mlp, mlp.layers[l]);
  return counter.bytes() / sizeof(float);
}

template <>
int64_t quantize_mlp<kIsa>(const Mlp& mlp) {
  Arena floats(mlp.packed), integers(mlp.quantized);
  for (int l = 0; l < mlp.depth; ++l) {
    const Layer& layer = mlp.layers[l];
    const PackedLayer from = take_layer(floats, mlp, layer);
    const QuantizedLayer to = take_quantized_layer(integers, layer);
    if (!to.forward.words) continue;
    quantize({from.forward, layer.inputs, layer.outputs}, to.forward);
    if (from.backward) quantize({from.backward, layer.outputs, layer.inputs}, to.backward);
  }
  return integers.bytes();
}

template <>
void pack_mlp<kIsa>(const PackParams& params, int threads) {
  const Mlp& mlp = params.mlp;
  // Workers take turns at the matrices: the forward and the backward one of each layer.
  Tickets tickets;
  for_each_worker(lesser(threads, 2 * mlp.depth), [&](int) {
    Arena arena(mlp.packed);
    int64_t mine = tickets.take();
    for (int l = 0; l < mlp.depth; ++l) {
      const Layer& layer = mlp.layers[l];
      const PackedLayer to = take_layer(arena, mlp, layer);
      if (mine == 2 * l) {
        pack(params.biases[l], 1, layer.outputs, 0, 1, to.bias);
        const int depth = layer.diagonal ? 1 : layer.inputs;
        pack(params.weights[l], depth, layer.outputs, 1, depth, to.forward);
        mine = tickets.take();
      }
      if (mine == 2 * l + 1) {
        if (to.backward) pack(params.weights[l], layer.outputs, layer.inputs, layer.inputs, 1, to.backward);
        mine = tickets.take();
      }
    }
  });
}

}  // namespace tx::cpu
