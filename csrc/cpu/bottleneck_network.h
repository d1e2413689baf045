// The encoder or the decoder on one thread: a tile of sequences goes through a chunk of time steps at a time.
//
// Buffers hold one row for each step of each sequence, time-major: row `step * sequences + sequence`. Only the
// recurrence goes step by step; every other product covers a whole chunk, which is sized to stay in the cache.
#pragma once

#include "core/bottleneck.h"
#include "cpu/arena.h"
#include "cpu/gemm.h"

namespace tx::cpu {
inline namespace TX_ISA {

// Rows of floats, with room to read a whole vector from any column.
struct Rows {
  float* data;
  int64_t stride;

  TX_INLINE float* operator[](int64_t row) const { return data + row * stride; }
  TX_INLINE Rows from(int64_t row) const { return {(*this)[row], stride}; }
};

Rows take_rows(Arena& arena, int64_t rows, int width);

// Calls `body(column, lanes in use)` for each vector of a row.
template <class Body>
TX_INLINE void for_each_vector(int width, Body body) {
  int column = 0;
  for (; column + kLanes <= width; column += kLanes) body(column, kLanes);
  if (column < width) body(column, width - column);
}

// Copies a row of the user's input.
void read_input(float* to, const float* from, int count);

struct Chunk {
  int sequences, steps;

  TX_INLINE int rows() const { return sequences * steps; }
};

// What the LSTM's forward pass leaves for its backward pass. `hidden` and `cell` begin with one extra step, the state
// before the first, so a chunk's outputs start at row `sequences`.
struct LstmTape {
  Rows inputs, gates, squashed_cell, hidden, cell;

  LstmTape() = default;
  LstmTape(Arena& arena, const GaussianLstm<const float>& net, int64_t sequences, int64_t steps);
  LstmTape from(int64_t row) const;
  // Makes the state after `chunk` the state before the first step, so that the next chunk can reuse the rows.
  void rewind(Chunk chunk) const;
};

struct HeadTape {
  Rows units, outputs;

  HeadTape() = default;
  HeadTape(Arena& arena, const GaussianLstm<const float>& net, int64_t rows);
  HeadTape from(int64_t row) const;
};

// The gradients of one chunk's activations.
struct ChunkGrads {
  Rows outputs, units, gates;
  Rows carried;  // Of the previous hidden state in the first `hidden` columns, and of the inputs in those after.
  Rows cell;     // One row for each sequence.

  ChunkGrads() = default;
  ChunkGrads(Arena& arena, const GaussianLstm<const float>& net, int sequences, int rows);
  // Call before the backward pass of a tile's last chunk.
  void reset(int sequences) const;
};

// One worker's sums. A weight is held transposed where that puts its longer side along the vectors.
struct WeightGrads {
  Rows input, recurrent, gate_bias, head, head_bias, output, output_bias;
  int64_t floats;  // The buffers are consecutive, from `input.data` on.

  WeightGrads() = default;
  WeightGrads(Arena& arena, const GaussianLstm<const float>& net);
  void clear() const;
  void add(const WeightGrads& other) const;
  void write(const GaussianLstm<float>& to) const;
};

class Network {
 public:
  enum class Gradients { kNone, kWeights, kWeightsAndInputs };

  Network(Arena& arena, const GaussianLstm<const float>& net, Gradients gradients);
  // Lays the weights out for the products; call it once before anything below.
  void pack_weights();

  void lstm_forward(const LstmTape& tape, Chunk chunk) const;
  void head_forward(Rows hidden, const HeadTape& tape, int rows) const;
  // From `grads.outputs` to `hidden_grads`.
  void head_backward(Rows hidden, const HeadTape& tape, int rows, const ChunkGrads& grads, Rows hidden_grads,
                     const WeightGrads& sums) const;
  // From `hidden_grads` to `grads.carried`. A tile's chunks must come last first, with the same `grads`.
  void lstm_backward(const LstmTape& tape, Chunk chunk, Rows hidden_grads, const ChunkGrads& grads,
                     const WeightGrads& sums) const;

 private:
  const GaussianLstm<const float> net_;
  const Gradients gradients_;
  PackedMatrix input_, recurrent_, head_, output_;
  // `recurrent_back_` fills its padding with the first inputs' columns, which then cost nothing; `input_back_` has the
  // rest.
  PackedMatrix recurrent_back_{}, input_back_{}, head_back_{}, output_back_{};
  float *gate_bias_, *gate_gain_, *head_bias_, *output_bias_, *joined_ = nullptr;
};

}  // namespace TX_ISA
}  // namespace tx::cpu
