#include "cpu/bottleneck_network.h"

#include "core/lstm.h"

namespace tx {

// The largest part of the time outside the products. A power of two needs fewer operations than exp.
template <>
TX_INLINE cpu::Vec squash(cpu::Vec x, cpu::Vec gain) {
  return gain / (1.0f + Math<cpu::Vec>::exp2(x * (gain * -1.44269504f))) + (1.0f - gain);
}

}  // namespace tx

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

void copy_padded(float* to, const float* from, int count) {
  for_each_vector(count, [&](int j, int used) { store(to + j, load_first(from + j, used)); });
}

// A row holds the four gates end to end, as in PyTorch, so that the products waste no more than one vector.
TX_INLINE Gates<Vec> load_gates(const float* from, int hidden) {
  return {load(from), load(from + hidden), load(from + 2 * hidden), load(from + 3 * hidden)};
}

TX_INLINE LstmTape::Layer rows_from(const LstmTape::Layer& tape, int64_t row) {
  return {tape.gates.from(row), tape.squashed_cell.from(row), tape.hidden.from(row), tape.cell.from(row)};
}

void activate_gates(Rows gates, int rows, int width, const float* gains) {
  for (int j = 0; j < width; j += kLanes) {
    const Vec gain = load(gains + j);
    for (int row = 0; row < rows; ++row) store(gates[row] + j, squash(load(gates[row] + j), gain));
  }
}

// For `rows` of a step's `sequences`.
void step_cells(const LstmTape::Layer tape, int rows, int sequences, int hidden) {
  for (int row = 0; row < rows; ++row) {
    for (int j = 0; j < hidden; j += kLanes) {
      const Gates<Vec> gates = load_gates(tape.gates[row] + j, hidden);
      const Vec cell = next_cell(gates, load(tape.cell[row] + j)), squashed = squash_cell(cell);
      store(tape.cell[sequences + row] + j, cell);
      store(tape.squashed_cell[row] + j, squashed);
      store(tape.hidden[sequences + row] + j, gates.output * squashed);
    }
  }
}

void step_cells_back(const LstmTape::Layer tape, int rows, int hidden, Rows from_above, Rows from_next_step,
                     Rows cell_grads, Rows gate_grads) {
  for (int row = 0; row < rows; ++row) {
    // Last vector first: what it writes past the end of one gate is then replaced by the start of the next.
    for (int j = padded(hidden) - kLanes; j >= 0; j -= kLanes) {
      Vec cell_grad = load(cell_grads[row] + j);
      const Gates<Vec> grad = cell_backward(load_gates(tape.gates[row] + j, hidden), load(tape.cell[row] + j),
                                            load(tape.squashed_cell[row] + j),
                                            load(from_above[row] + j) + load(from_next_step[row] + j), cell_grad);
      store(cell_grads[row] + j, cell_grad);
      float* to = gate_grads[row] + j;
      store(to, grad.input);
      store(to + hidden, grad.forget);
      store(to + 2 * hidden, grad.candidate);
      store(to + 3 * hidden, grad.output);
    }
  }
}

// A product that is made once for each chunk.
void apply(const WeightMatrix& matrix, Chunk chunk, Rows a, float* bias, Rows c) {
  matrix.take_turn();
  matrix.multiply(chunk.rows(), a, {bias, 0}, c);
}

}  // namespace

void read_input(float* to, const float* from, int count) {
  for_each_vector(count, [&](int j, int used) { store(to + j, inf_to_nan(load_first(from + j, used))); });
}

Softmax softmax_of(const float* logits, int classes) {
  Vec least_negated = splat(INFINITY), total{};
  for_each_vector(classes, [&](int j, int used) {
    least_negated = first_lanes(used) ? lesser(least_negated, -load(logits + j)) : least_negated;
  });
  Softmax softmax{-least(least_negated), 0.0f};
  for_each_vector(classes, [&](int j, int used) { total += keep_first(softmax.unnormalized(load(logits + j)), used); });
  softmax.total = sum(total);
  return softmax;
}

LstmTape::LstmTape(Arena& arena, const NetworkSizes& net, int64_t sequences, int64_t steps)
    : sizes(net), inputs(take_rows(arena, sequences * steps, net.inputs + kLanes - 1)), layers{} {
  for (int i = 0; i < net.layers; ++i) {
    layers[i] = {take_rows(arena, sequences * steps, 4 * net.hidden), take_rows(arena, sequences * steps, net.hidden),
                 take_rows(arena, sequences * (steps + 1), net.hidden),
                 take_rows(arena, sequences * (steps + 1), net.hidden)};
  }
}

Rows LstmTape::inputs_of(int layer, Chunk chunk) const {
  return layer == 0 ? inputs.from(chunk.tape_row) : layers[layer - 1].hidden.from(chunk.tape_row + chunk.sequences);
}

void LstmTape::read_state(int64_t row, const float* states, int64_t sequence) const {
  for (int i = 0; i < sizes.layers; ++i) {
    const auto read = [&](float* to, int64_t at) {
      states ? copy_padded(to, states + at, sizes.hidden) : fill(to, 0.0f, padded(sizes.hidden));
    };
    read(layers[i].hidden[row], sizes.state_offset(sequence, i));
    read(layers[i].cell[row], sizes.state_offset(sequence, i) + sizes.hidden);
  }
}

void LstmTape::write_state(int64_t row, float* states, int64_t sequence) const {
  for (int i = 0; i < sizes.layers; ++i) {
    copy(states + sizes.state_offset(sequence, i), layers[i].hidden[row], sizes.hidden);
    copy(states + sizes.state_offset(sequence, i) + sizes.hidden, layers[i].cell[row], sizes.hidden);
  }
}

void LstmTape::rewind(Chunk chunk) const {
  for (int i = 0; i < sizes.layers; ++i) {
    const Rows states[] = {layers[i].hidden, layers[i].cell};
    for (const Rows state : states) copy(state[0], state[chunk.rows()], chunk.sequences * state.stride);
  }
}

ChunkGrads::ChunkGrads(Arena& arena, const NetworkSizes& net, int sequences, int rows)
    : sizes(net),
      outputs(take_rows(arena, rows, net.outputs + kLanes - 1)),
      units(take_rows(arena, rows, net.head)),
      gates(take_rows(arena, rows, 3 * net.hidden + padded(net.hidden))),
      layers{} {
  for (int i = 0; i < net.layers; ++i) {
    layers[i] = {take_rows(arena, rows, net.hidden + padded(net.inputs_of(i))),
                 take_rows(arena, sequences, net.hidden)};
  }
}

void ChunkGrads::reset(int sequences) const {
  for (int i = 0; i < sizes.layers; ++i) {
    const Rows grads[] = {layers[i].carried, layers[i].cell};
    for (const Rows grad : grads) fill(grad.data, 0.0f, sequences * grad.stride);
  }
}

void ChunkGrads::write_state(int row, float* state_grads, int64_t sequence) const {
  for (int i = 0; i < sizes.layers; ++i) {
    copy(state_grads + sizes.state_offset(sequence, i), layers[i].carried[row], sizes.hidden);
    copy(state_grads + sizes.state_offset(sequence, i) + sizes.hidden, layers[i].cell[row], sizes.hidden);
  }
}

WeightGrads::WeightGrads(Arena& arena, const NetworkWeights<float>& to, bool in_place, Arithmetic arithmetic)
    : layers{}, to_(&to) {
  const auto sum_for = [&](float* gradient, int outputs, int inputs) {
    return GradientSum(arena, gradient, outputs, inputs, in_place, arithmetic);
  };
  const int gates = 4 * to.hidden;
  for (int i = 0; i < to.layers; ++i) {
    layers[i] = {sum_for(to.lstm[i].input_weight, gates, to.inputs_of(i)),
                 sum_for(to.lstm[i].recurrent_weight, gates, to.hidden), sum_for(to.lstm[i].input_bias, 1, gates)};
  }
  head = sum_for(to.head_weight, to.head, to.hidden);
  head_bias = sum_for(to.head_bias, 1, to.head);
  output = sum_for(to.output_weight, to.outputs, to.head);
  output_bias = sum_for(to.output_bias, 1, to.outputs);
}

template <class Body>
void WeightGrads::for_each(const WeightGrads& other, Body body) const {
  for (int i = 0; i < to_->layers; ++i) {
    body(layers[i].input, other.layers[i].input);
    body(layers[i].recurrent, other.layers[i].recurrent);
    body(layers[i].bias, other.layers[i].bias);
  }
  body(head, other.head);
  body(head_bias, other.head_bias);
  body(output, other.output);
  body(output_bias, other.output_bias);
}

void WeightGrads::clear() const {
  for_each(*this, [](const GradientSum& sum, const GradientSum&) { sum.clear(); });
}

void WeightGrads::add(const WeightGrads& other) const {
  for_each(other, [](const GradientSum& sum, const GradientSum& twin) { sum.add(twin); });
}

void WeightGrads::write() const {
  for_each(*this, [](const GradientSum& sum, const GradientSum&) { sum.write(); });
  for (int i = 0; i < to_->layers; ++i) copy(to_->lstm[i].recurrent_bias, to_->lstm[i].input_bias, 4 * to_->hidden);
}

Network::Network(Arena& arena, const NetworkWeights<const float>& net, Options options)
    : net_(net), team_(options.forward.team) {
  const auto forward = [&](const float* weight, int outputs, int inputs, bool may_quantize = true) {
    const Arithmetic arithmetic{team_, options.forward.quantized && may_quantize};
    return WeightMatrix(arena, options.packing, {weight, 1, inputs}, inputs, outputs, arithmetic);
  };
  const auto backward = [&](const float* weight, int outputs, int inputs) {
    return WeightMatrix(arena, options.packing, {weight, inputs, 1}, outputs, inputs, options.backward);
  };
  const int gates = 4 * net.hidden;
  for (int i = 0; i < net.layers; ++i) {
    // The user's columns may differ widely in scale, and the integers of a row share one.
    layers_[i].input = forward(net.lstm[i].input_weight, gates, net.inputs_of(i), i > 0);
    layers_[i].recurrent = forward(net.lstm[i].recurrent_weight, gates, net.hidden);
    layers_[i].bias = arena.take(padded(gates));
  }
  head_ = forward(net.head_weight, net.head, net.hidden);
  output_ = forward(net.output_weight, net.outputs, net.head);
  gate_gain_ = arena.take(padded(gates));
  head_bias_ = arena.take(padded(net.head));
  output_bias_ = arena.take(padded(net.outputs));
  if (options.gradients == Gradients::kNone) return;

  for (int i = 0; i < net.layers; ++i) {
    constexpr int kMostJoinedInputs = 16, kMostJoinedHidden = 128;
    Layer& layer = layers_[i];
    const int inputs = i > 0 || options.gradients == Gradients::kWeightsAndInputs ? net.inputs_of(i) : 0;
    if (inputs > 0 && inputs <= kMostJoinedInputs && net.hidden <= kMostJoinedHidden) {
      layer.joined = arena.take(gates * (net.hidden + inputs));
      layer.recurrent_back = backward(layer.joined, gates, net.hidden + inputs);
    } else {
      layer.recurrent_back = backward(net.lstm[i].recurrent_weight, gates, net.hidden);
      layer.has_input_back = inputs > 0;
      if (layer.has_input_back) layer.input_back = backward(net.lstm[i].input_weight, gates, inputs);
    }
  }
  head_back_ = backward(net.head_weight, net.head, net.hidden);
  output_back_ = backward(net.output_weight, net.outputs, net.head);
}

void Network::pack_weights() const {
  const int hidden = net_.hidden, gates = 4 * hidden;
  for (int i = 0; i < net_.layers; ++i) {
    const Layer& layer = layers_[i];
    const LstmWeights<const float>& weights = net_.lstm[i];
    for_each_vector(gates, [&](int j, int used) {
      store(layer.bias + j, load_first(weights.input_bias + j, used) + load_first(weights.recurrent_bias + j, used));
    });
    for (int k = 0, inputs = net_.inputs_of(i); layer.joined && k < gates; ++k) {
      copy(layer.joined + k * (hidden + inputs), weights.recurrent_weight + k * hidden, hidden);
      copy(layer.joined + k * (hidden + inputs) + hidden, weights.input_weight + k * inputs, inputs);
    }
    const WeightMatrix* matrices[] = {&layer.input, &layer.recurrent, &layer.recurrent_back, &layer.input_back};
    for (const WeightMatrix* matrix : matrices) matrix->pack_once();
  }
  const WeightMatrix* matrices[] = {&head_, &output_, &head_back_, &output_back_};
  for (const WeightMatrix* matrix : matrices) matrix->pack_once();
  for (int j = 0; j < padded(gates); ++j) gate_gain_[j] = gate_gain(j / hidden);
  copy_padded(head_bias_, net_.head_bias, net_.head);
  copy_padded(output_bias_, net_.output_bias, net_.outputs);
}

void Network::lstm_forward(const LstmTape& tape, Chunk chunk) const {
  for (int i = 0; i < net_.layers; ++i) {
    const Layer& layer = layers_[i];
    apply(layer.input, chunk, tape.inputs_of(i, chunk), layer.bias, tape.layers[i].gates.from(chunk.tape_row));
    layer.recurrent.take_turn();
    for (int row = 0; row < chunk.rows(); row += chunk.sequences) {
      const LstmTape::Layer step = rows_from(tape.layers[i], chunk.tape_row + row);
      if (row > 0 || !chunk.from_zero) layer.recurrent.multiply(chunk.sequences, step.hidden, step.gates, step.gates);
      team_.share(chunk.sequences, 1, [&](int first, int count) {
        activate_gates(step.gates.from(first), count, 4 * net_.hidden, gate_gain_);
        step_cells(rows_from(step, first), count, chunk.sequences, net_.hidden);
      });
    }
  }
}

void Network::head_forward(const LstmTape& tape, Chunk chunk, Rows units, Rows outputs) const {
  const int width = net_.head;
  apply(head_, chunk, tape.inputs_of(net_.layers, chunk), head_bias_, units);
  for (int row = 0; row < chunk.rows(); ++row) {
    for (int j = 0; j < width; j += kLanes) store(units[row] + j, greater(load(units[row] + j), Vec{}));
  }
  apply(output_, chunk, units, output_bias_, outputs);
}

void Network::head_backward(const LstmTape& tape, Chunk chunk, Rows units, const ChunkGrads& grads, Rows hidden_grads,
                            const WeightGrads& sums) const {
  const Rows unit_grads = grads.units;
  const int rows = chunk.rows(), width = net_.head;
  sums.output.add_outer_products(rows, grads.outputs, units);
  sums.output_bias.add_column_sums(rows, grads.outputs);
  apply(output_back_, chunk, grads.outputs, nullptr, unit_grads);
  for (int row = 0; row < rows; ++row) {
    for (int j = 0; j < width; j += kLanes) {
      store(unit_grads[row] + j, load(units[row] + j) <= Vec{} ? Vec{} : load(unit_grads[row] + j));
    }
  }
  sums.head.add_outer_products(rows, unit_grads, tape.inputs_of(net_.layers, chunk));
  sums.head_bias.add_column_sums(rows, unit_grads);
  apply(head_back_, chunk, unit_grads, nullptr, hidden_grads);
}

void Network::lstm_backward(const LstmTape& tape, Chunk chunk, Rows hidden_grads, const ChunkGrads& grads,
                            const WeightGrads& sums) const {
  const int rows = chunk.rows(), skipped = chunk.from_zero ? chunk.sequences : 0;
  for (int i = net_.layers - 1; i >= 0; hidden_grads = grads.inputs_of(i--)) {
    const Layer& layer = layers_[i];
    const Rows carried = grads.layers[i].carried;
    layer.recurrent_back.take_turn();
    // The later chunk's first step left its result in the first rows.
    for (int row = rows - chunk.sequences, next = 0; row >= 0; next = row, row -= chunk.sequences) {
      team_.share(chunk.sequences, 1, [&](int first, int count) {
        step_cells_back(rows_from(tape.layers[i], chunk.tape_row + row + first), count, net_.hidden,
                        hidden_grads.from(row + first), carried.from(next + first), grads.layers[i].cell.from(first),
                        grads.gates.from(row + first));
      });
      if (row < skipped && !layer.joined) break;
      layer.recurrent_back.multiply(chunk.sequences, grads.gates.from(row), {}, carried.from(row));
    }
    if (layer.has_input_back) apply(layer.input_back, chunk, grads.gates, nullptr, grads.inputs_of(i));
    sums.layers[i].input.add_outer_products(rows, grads.gates, tape.inputs_of(i, chunk));
    sums.layers[i].recurrent.add_outer_products(rows - skipped, grads.gates.from(skipped),
                                                tape.layers[i].hidden.from(chunk.tape_row + skipped));
    sums.layers[i].bias.add_column_sums(rows, grads.gates);
  }
}

}  // namespace TX_ISA
}  // namespace tx::cpu
