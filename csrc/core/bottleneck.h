// The arguments of the causal information bottleneck's two operations, shared by the CPU and CUDA kernels.
// Every array is contiguous and row-major.
#pragma once

#include "core/math.h"

namespace tx {

// A one-layer LSTM with a Linear-ReLU-Linear head, in PyTorch's layout. T is `const float`, or `float` for gradients.
template <class T>
struct GaussianLstm {
  int inputs, hidden, head, outputs;
  T* input_weight;      // (4 hidden, inputs), for the input, forget, candidate and output gates in turn
  T* recurrent_weight;  // (4 hidden, hidden)
  T* input_bias;        // (4 hidden)
  T* recurrent_bias;    // (4 hidden)
  T* head_weight;       // (head, hidden)
  T* head_bias;         // (head)
  T* output_weight;     // (2 outputs, head), for the means and then the raw standard deviations
  T* output_bias;       // (2 outputs)
};

// Points `net` at consecutive pieces of `flat`, in the order of its fields, and moves `flat` past them.
TX_INLINE GaussianLstm<float> carve_like(const GaussianLstm<const float>& net, float*& flat) {
  const int64_t gates = 4 * net.hidden, head = net.head, outputs = 2 * net.outputs;
  const int64_t sizes[8] = {
      gates * net.inputs, gates * net.hidden, gates, gates, head * net.hidden, head, outputs * head, outputs};
  float* at[8];
  for (int i = 0; i < 8; flat += sizes[i++]) at[i] = flat;
  return {net.inputs, net.hidden, net.head, net.outputs, at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]};
}

struct BottleneckModel {
  GaussianLstm<const float> encoder, decoder;

  TX_INLINE int latent() const { return encoder.outputs; }
  TX_INLINE int sides() const { return decoder.inputs - encoder.outputs; }
  TX_INLINE int targets() const { return decoder.outputs; }
};

struct BottleneckLossParams {
  BottleneckModel model;
  int64_t batch, steps;
  const float* x;       // (batch, steps, encoder.inputs)
  const float* y;       // (batch, steps, targets)
  const float* noise;   // (batch, steps, latent)
  const float* side;    // (batch, steps, sides); null if there are none
  const uint8_t* mask;  // (batch, steps); null keeps every step
  float beta;
  const float* term_weights;  // (2): the gradients are those of [0] nll + [1] kl; null stands for (1, beta)

  float *loss, *nll, *kl;  // scalars
  // The gradients. With `weight_grads` null there is no backward pass; each of the others may be null by itself.
  float* weight_grads;  // the encoder's weights and then the decoder's, as `carve_like` lays them out
  float *x_grad, *y_grad, *side_grad;

  void* workspace;
  int threads;  // CPU only

  TX_INLINE float nll_weight() const { return term_weights ? term_weights[0] : 1.0f; }
  TX_INLINE float kl_weight() const { return term_weights ? term_weights[1] : beta; }
  TX_INLINE bool keeps(int64_t sequence, int64_t step) const { return !mask || mask[sequence * steps + step]; }

  // Writes the three results from the sums of the terms over `kept` steps.
  TX_INLINE void report(double nll_sum, double kl_sum, int64_t kept) const {
    const double count = double(greater<int64_t>(kept, 1));
    *nll = float(nll_sum / count);
    *kl = float(kl_sum / count);
    *loss = *nll + beta * *kl;
  }
};

struct BottleneckPredictParams {
  BottleneckModel model;
  int64_t batch, steps;
  int paths;
  const float* x;              // (batch, steps, encoder.inputs)
  const float* side;           // (batch, steps, sides); null if there are none
  const float* noise;          // (steps, paths, latent)
  const float* encoder_state;  // (batch, 2, encoder.hidden): h and c
  const float* decoder_state;  // (batch, paths, 2, decoder.hidden)

  float *mean, *std;  // (batch, steps, targets)
  float *next_encoder_state, *next_decoder_state;

  void* workspace;
  int threads;  // CPU only
};

}  // namespace tx
