// The LSTM cell as PyTorch defines it, and its backward pass.
#pragma once

#include "core/activations.h"

namespace tx {

template <class V>
struct Gates {
  V input, forget, candidate, output;
};

// An infinite input would only saturate the gates and give a plausible number.
template <class V>
TX_INLINE V inf_to_nan(V x) {
  return x + (x - x);
}

// The sigmoid for `gain` 1 and tanh for `gain` 2, so that one pass without branches activates all four gates.
template <class V>
TX_INLINE V squash(V x, V gain) {
  return gain * sigmoid(gain * x) + (1.0f - gain);
}

#ifdef __CUDA_ARCH__
// This lies on the critical path of every step. The hardware's approximations are within a few 1e-7 here.
template <>
TX_INLINE float squash(float x, float gain) {
  return __fdividef(gain, 1.0f + __expf(-gain * x)) + (1.0f - gain);
}
#endif

// `gate` counts the fields of Gates.
TX_INLINE float gate_gain(int gate) { return gate == 2 ? 2.0f : 1.0f; }

template <class V>
TX_INLINE V squash_cell(V cell) {
  return squash(cell, Math<V>::splat(2.0f));
}

// From the activated gates. The hidden state is then gates.output * squash_cell(cell).
template <class V>
TX_INLINE V next_cell(const Gates<V>& gates, V previous_cell) {
  return gates.forget * previous_cell + gates.input * gates.candidate;
}

// The gradients of the gates before their activation. `cell_grad` comes in from the next step and goes out to the
// previous one.
template <class V>
TX_INLINE Gates<V> cell_backward(const Gates<V>& gates, V previous_cell, V squashed_cell, V hidden_grad, V& cell_grad) {
  const V through_output = hidden_grad * gates.output;
  const V total = cell_grad + through_output * (1.0f - squashed_cell * squashed_cell);
  const V through_input = total * gates.input;
  cell_grad = total * gates.forget;
  return {through_input * gates.candidate * (1.0f - gates.input), cell_grad * previous_cell * (1.0f - gates.forget),
          through_input * (1.0f - gates.candidate * gates.candidate),
          through_output * squashed_cell * (1.0f - gates.output)};
}

}  // namespace tx
