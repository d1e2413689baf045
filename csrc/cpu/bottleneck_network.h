// The encoder or the decoder: a tile of sequences goes through a chunk of time steps at a time.
//
// Buffers hold one row for each step of each sequence, time-major: row `step * sequences + sequence`. Only the
// recurrence goes step by step; every other product covers a whole chunk, which is sized to stay in the cache.
#pragma once

#include "core/bottleneck.h"
#include "core/categorical.h"
#include "cpu/bottleneck_products.h"

namespace tx::cpu {
inline namespace TX_ISA {

// Copies a row of the user's input.
void read_input(float* to, const float* from, int count);

Softmax softmax_of(const float* logits, int classes);

struct Chunk {
  int sequences, steps;
  int64_t tape_row = 0;    // Where it begins on a tape that holds earlier chunks too.
  bool from_zero = false;  // The state before it is zero and needs no gradient, which spares that step's products.

  TX_INLINE int rows() const { return sequences * steps; }
};

// What the LSTM's forward pass leaves for its backward pass.
struct LstmTape {
  // `hidden` and `cell` begin with one extra step, the state before the first.
  struct Layer {
    Rows gates, squashed_cell, hidden, cell;
  };

  NetworkSizes sizes;
  Rows inputs;  // A whole vector may be written at any column.
  Layer layers[kMaxLstmLayers];

  LstmTape() = default;
  LstmTape(Arena& arena, const NetworkSizes& sizes, int64_t sequences, int64_t steps);

  // A chunk's rows of what `layer` reads. The head is the layer after the last.
  Rows inputs_of(int layer, Chunk chunk) const;

  // These two move the state in `row` from or to a sequence's place in the caller's array. Null stands for zeros.
  void read_state(int64_t row, const float* states, int64_t sequence) const;
  void write_state(int64_t row, float* states, int64_t sequence) const;
  // Makes the state after `chunk` the state before the first step, so that the next chunk can reuse the rows.
  void rewind(Chunk chunk) const;
};

// The gradients of one chunk's activations.
struct ChunkGrads {
  struct Layer {
    Rows carried;  // Of the previous hidden state in the first `hidden` columns, and of the inputs in those after.
    Rows cell;     // One row for each sequence.
  };

  NetworkSizes sizes;
  Rows outputs;  // A whole vector may be written at any column.
  Rows units, gates;
  Layer layers[kMaxLstmLayers];

  ChunkGrads() = default;
  ChunkGrads(Arena& arena, const NetworkSizes& sizes, int sequences, int rows);

  TX_INLINE Rows inputs_of(int layer) const { return layers[layer].carried.from_column(sizes.hidden); }

  // Call before the backward pass of a tile's last chunk.
  void reset(int sequences) const;
  // Call after that of its first.
  void write_state(int row, float* state_grads, int64_t sequence) const;
};

// One worker's sums of the weights' gradients.
class WeightGrads {
 public:
  struct Layer {
    GradientSum input, recurrent, bias;
  };

  Layer layers[kMaxLstmLayers];
  GradientSum head, head_bias, output, output_bias;

  WeightGrads() = default;
  WeightGrads(Arena& arena, const NetworkWeights<float>& to, bool in_place, Arithmetic arithmetic);
  void clear() const;
  void add(const WeightGrads& other) const;
  void write() const;

 private:
  // Calls `body(a sum, its twin in other)` for each.
  template <class Body>
  void for_each(const WeightGrads& other, Body body) const;

  const NetworkWeights<float>* to_;
};

// The weights, laid out for the products. All workers share it.
class Network {
 public:
  enum class Gradients { kNone, kWeights, kWeightsAndInputs };

  struct Options {
    Gradients gradients = Gradients::kNone;
    Arithmetic forward{{1}, false}, backward{{1}, false};
    PackingBuffer* packing = nullptr;  // For a single worker only.
  };

  Network(Arena& arena, const NetworkWeights<const float>& net, Options options);
  // Call it once before anything below.
  void pack_weights() const;

  void lstm_forward(const LstmTape& tape, Chunk chunk) const;
  void head_forward(const LstmTape& tape, Chunk chunk, Rows units, Rows outputs) const;
  // From `grads.outputs` to `hidden_grads`.
  void head_backward(const LstmTape& tape, Chunk chunk, Rows units, const ChunkGrads& grads, Rows hidden_grads,
                     const WeightGrads& sums) const;
  // From `hidden_grads` to `grads.inputs_of(0)`. A tile's chunks must come last first, with the same `grads`.
  void lstm_backward(const LstmTape& tape, Chunk chunk, Rows hidden_grads, const ChunkGrads& grads,
                     const WeightGrads& sums) const;

 private:
  struct Layer {
    WeightMatrix input, recurrent;
    // A few inputs' gradients come with the hidden state's, from the weights side by side in `joined`, since their own
    // product would be mostly padding. More have `input_back`.
    WeightMatrix recurrent_back, input_back;
    float *bias, *joined;
    bool has_input_back;
  };

  const NetworkWeights<const float>& net_;
  const Team team_;
  Layer layers_[kMaxLstmLayers] = {};
  WeightMatrix head_{}, output_{}, head_back_{}, output_back_{};
  float *gate_gain_, *head_bias_, *output_bias_;
};

}  // namespace TX_ISA
}  // namespace tx::cpu
