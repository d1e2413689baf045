// Reading the bottleneck's arguments, for the CPU's module and the GPU's alike.
#pragma once

#include "bindings/fields.h"
#include "core/bottleneck.h"

namespace tx::bindings {

// `sizes` holds four numbers for each network, and `weights` eight pointers, in the order of the struct's fields.
inline GaussianLstm<const float> read_network(const py::dict& fields, int index) {
  const py::tuple sizes = fields["sizes"];
  const py::list weights = fields["weights"];
  int size[4];
  const float* at[8];
  for (int i = 0; i < 4; ++i) read(sizes[4 * index + i], size[i]);
  for (int i = 0; i < 8; ++i) read(weights[8 * index + i], at[i]);
  return {size[0], size[1], size[2], size[3], at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]};
}

inline BottleneckModel read_bottleneck_model(const py::dict& fields) {
  return {read_network(fields, 0), read_network(fields, 1)};
}

template <class Params>
Params read_bottleneck_common(const py::dict& fields) {
  Params params{};
  params.model = read_bottleneck_model(fields);
  TX_FIELD(batch);
  TX_FIELD(steps);
  TX_FIELD(x);
  TX_FIELD(side);
  TX_FIELD(noise);
  TX_FIELD(threads);
  return params;
}

inline BottleneckLossParams read_bottleneck_loss(const py::dict& fields) {
  auto params = read_bottleneck_common<BottleneckLossParams>(fields);
  TX_FIELD(y);
  TX_FIELD(mask);
  TX_FIELD(beta);
  TX_FIELD(term_weights);
  TX_FIELD(loss);
  TX_FIELD(nll);
  TX_FIELD(kl);
  TX_FIELD(weight_grads);
  TX_FIELD(x_grad);
  TX_FIELD(y_grad);
  TX_FIELD(side_grad);
  return params;
}

inline BottleneckPredictParams read_bottleneck_predict(const py::dict& fields) {
  auto params = read_bottleneck_common<BottleneckPredictParams>(fields);
  TX_FIELD(paths);
  TX_FIELD(encoder_state);
  TX_FIELD(decoder_state);
  TX_FIELD(mean);
  TX_FIELD(std);
  TX_FIELD(next_encoder_state);
  TX_FIELD(next_decoder_state);
  return params;
}

}  // namespace tx::bindings
