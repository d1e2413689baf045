// The arguments of the causal information bottleneck's two operations, shared by the CPU and CUDA kernels.
// Every array is contiguous and row-major.
#pragma once

#include "core/math.h"

namespace tx {

constexpr int kMaxLstmLayers = 8;  // As `MOST_LAYERS` in thesis_ext/_ops/bottleneck.py.

template <class T>
struct LstmWeights {
  T* input_weight;      // (4 hidden, the layer's inputs), for the input, forget, candidate and output gates in turn
  T* recurrent_weight;  // (4 hidden, hidden)
  T* input_bias;        // (4 hidden)
  T* recurrent_bias;    // (4 hidden)
};

struct NetworkSizes {
  int inputs, hidden, layers, head;
  int outputs;  // The means and then the raw standard deviations, or the logits.

  TX_INLINE int inputs_of(int layer) const { return layer == 0 ? inputs : hidden; }
  // A sequence's state is h and c of each layer in turn. This is where an h begins; its c follows.
  TX_INLINE int64_t state_offset(int64_t sequence, int layer) const { return (sequence * layers + layer) * 2 * hidden; }
};

// A stacked LSTM with a Linear-ReLU-Linear head, in PyTorch's layout. T is `const float`, or `float` for gradients.
template <class T>
struct NetworkWeights : NetworkSizes {
  LstmWeights<T> lstm[kMaxLstmLayers];
  T* head_weight;    // (head, hidden)
  T* head_bias;      // (head)
  T* output_weight;  // (outputs, head)
  T* output_bias;    // (outputs)
};

struct BottleneckModel {
  NetworkWeights<const float> encoder, decoder;
  bool categorical;  // The decoder's likelihood; otherwise it is Gaussian.

  TX_INLINE int latent() const { return encoder.outputs / 2; }
  TX_INLINE int sides() const { return decoder.inputs - latent(); }
  TX_INLINE int targets() const { return categorical ? decoder.outputs : decoder.outputs / 2; }
};

// One network's state: (sequences, layers, 2, hidden).
struct StateParams {
  const float* start;  // Null stands for zeros.
  float* end;          // After each sequence's last kept step; `start` itself if it has none.
  float* start_grad;   // The loss only; may be null.
};

struct BottleneckLossParams {
  BottleneckModel model;
  int64_t batch, steps;
  const float* x;         // (batch, steps, encoder.inputs)
  const float* y;         // (batch, steps, targets), if Gaussian
  const int64_t* labels;  // (batch, steps), if categorical
  const float* noise;     // (batch, steps, latent)
  const float* side;      // (batch, steps, sides); null if there are none
  const uint8_t* mask;    // (batch, steps); null keeps every step
  StateParams encoder_state, decoder_state;
  float beta;
  const float* term_weights;  // (2): the gradients are those of [0] nll + [1] kl; null stands for (1, beta)

  float *loss, *nll, *kl;  // scalars
  // The gradients. With `encoder_grads.head_bias` null there is no backward pass; each of the inputs' may be null.
  NetworkWeights<float> encoder_grads, decoder_grads;
  float *x_grad, *y_grad, *side_grad;

  void* workspace;
  int threads;                               // CPU only
  bool quantize_forward, quantize_backward;  // CPU only: that pass may make its large products in 16-bit integers

  TX_INLINE bool has_backward() const { return encoder_grads.head_bias; }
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
  const float* x;                            // (batch, steps, encoder.inputs)
  const float* side;                         // (batch, steps, sides); null if there are none
  const float* noise;                        // (steps, paths, latent)
  StateParams encoder_state, decoder_state;  // The decoder's has a sequence for each path: (batch, paths).

  float *mean, *std;  // (batch, steps, targets); if categorical, those of the one-hot target

  void* workspace;
  int threads;  // CPU only
};

}  // namespace tx
