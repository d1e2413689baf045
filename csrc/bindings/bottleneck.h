// Reading the bottleneck's arguments, for the CPU's module and the GPU's alike.
#pragma once

#include <utility>

#include "bindings/fields.h"
#include "core/bottleneck.h"

namespace tx::bindings {

// Sets each weight to `next(its number of floats)`, in the order of the state dict.
template <class T, class Next>
NetworkWeights<T> locate_weights(const NetworkSizes& sizes, Next next) {
  NetworkWeights<T> net{sizes, {}, {}, {}, {}, {}};
  const int64_t gates = 4 * net.hidden, head = net.head;
  for (int i = 0; i < net.layers; ++i) {
    net.lstm[i] = {next(gates * net.inputs_of(i)), next(gates * net.hidden), next(gates), next(gates)};
  }
  net.head_weight = next(head * net.hidden);
  net.head_bias = next(head);
  net.output_weight = next(net.outputs * head);
  net.output_bias = next(net.outputs);
  return net;
}

// `sizes` holds a NetworkSizes for each network, and `weights` the encoder's pointers and then the decoder's.
inline BottleneckModel read_bottleneck_model(const py::dict& fields) {
  const py::tuple sizes = fields["sizes"];
  const py::list weights = fields["weights"];
  size_t next = 0;
  const auto read_network = [&](const py::tuple& size) {
    const auto at = [&](int i) { return size[i].cast<int>(); };
    if (at(2) > kMaxLstmLayers) throw py::value_error("the LSTM has more layers than the kernels take");
    return locate_weights<const float>({at(0), at(1), at(2), at(3), at(4)}, [&](int64_t) {
      const float* weight;
      read(weights[next++], weight);
      return weight;
    });
  };
  return {read_network(sizes[0]), read_network(sizes[1]), fields["categorical"].cast<bool>()};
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
  TX_FIELD(encoder_state.start);
  TX_FIELD(decoder_state.start);
  TX_FIELD(encoder_state.end);
  TX_FIELD(decoder_state.end);
  TX_FIELD(threads);
  return params;
}

inline BottleneckLossParams read_bottleneck_loss(const py::dict& fields) {
  auto params = read_bottleneck_common<BottleneckLossParams>(fields);
  params.model.categorical ? read(fields["y"], params.labels) : read(fields["y"], params.y);
  TX_FIELD(mask);
  TX_FIELD(beta);
  TX_FIELD(term_weights);
  TX_FIELD(loss);
  TX_FIELD(nll);
  TX_FIELD(kl);
  TX_FIELD(x_grad);
  TX_FIELD(y_grad);
  TX_FIELD(side_grad);
  TX_FIELD(encoder_state.start_grad);
  TX_FIELD(decoder_state.start_grad);
  TX_FIELD(quantize_forward);
  TX_FIELD(quantize_backward);
  float* flat;  // The gradients of all the weights, end to end.
  read(fields["weight_grads"], flat);
  if (flat) {
    const auto next = [&](int64_t floats) { return std::exchange(flat, flat + floats); };
    params.encoder_grads = locate_weights<float>(params.model.encoder, next);
    params.decoder_grads = locate_weights<float>(params.model.decoder, next);
  }
  return params;
}

inline BottleneckPredictParams read_bottleneck_predict(const py::dict& fields) {
  auto params = read_bottleneck_common<BottleneckPredictParams>(fields);
  TX_FIELD(paths);
  TX_FIELD(mean);
  TX_FIELD(std);
  return params;
}

}  // namespace tx::bindings
