#include "cpu/bottleneck_network.h"

#include "core/lstm.h"

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

PackedMatrix reserve(Arena& arena, int depth, int width) {
  return {arena.take(packed_size(depth, width)), depth, width};
}

void pack_into(PackedMatrix to, const float* source, int64_t depth_stride, int64_t width_stride) {
  pack(source, to.depth, to.width, depth_stride, width_stride, const_cast<float*>(to.data));
}

void copy_padded(float* to, const float* from, int count) {
  for_each_vector(count, [&](int j, int used) { store(to + j, load_first(from + j, used)); });
}

void multiply_rows(int rows, Rows a, PackedMatrix b, const float* bias, Rows c) {
  multiply(rows, a.data, a.stride, b, bias, 0, c.data, c.stride);
}

// sums += transpose(a) b, over `rows` rows.
void add_outer_products(int rows, Rows a, int a_width, Rows b, int b_width, Rows sums) {
  add_transposed_product(rows, a_width, b_width, a.data, a.stride, b.data, b.stride, sums.data, sums.stride);
}

void add_column_sums(int rows, Rows values, int width, float* sums) {
  for (int j = 0; j < width; j += kLanes) {
    Vec total{};
    for (int row = 0; row < rows; ++row) total += load(values[row] + j);
    store(sums + j, load(sums + j) + total);
  }
}

// A row holds the four gates end to end, as in PyTorch, so that the products waste no more than one vector.
TX_INLINE Gates<Vec> load_gates(const float* from, int hidden) {
  return {load(from), load(from + hidden), load(from + 2 * hidden), load(from + 3 * hidden)};
}

void activate_gates(Rows gates, int rows, int width, const float* gains) {
  for (int j = 0; j < width; j += kLanes) {
    const Vec gain = load(gains + j);
    for (int row = 0; row < rows; ++row) store(gates[row] + j, squash(load(gates[row] + j), gain));
  }
}

void step_cells(const LstmTape tape, int sequences, int hidden) {
  for (int row = 0; row < sequences; ++row) {
    for (int j = 0; j < hidden; j += kLanes) {
      const Gates<Vec> gates = load_gates(tape.gates[row] + j, hidden);
      const Vec cell = next_cell(gates, load(tape.cell[row] + j)), squashed = squash_cell(cell);
      store(tape.cell[sequences + row] + j, cell);
      store(tape.squashed_cell[row] + j, squashed);
      store(tape.hidden[sequences + row] + j, gates.output * squashed);
    }
  }
}

void step_cells_back(const LstmTape tape, int sequences, int hidden, Rows from_head, Rows from_next_step,
                     Rows cell_grads, Rows gate_grads) {
  for (int row = 0; row < sequences; ++row) {
    for_each_vector(hidden, [&](int j, int used) {
      Vec cell_grad = load(cell_grads[row] + j);
      const Gates<Vec> grad = cell_backward(load_gates(tape.gates[row] + j, hidden), load(tape.cell[row] + j),
                                            load(tape.squashed_cell[row] + j),
                                            load(from_head[row] + j) + load(from_next_step[row] + j), cell_grad);
      store(cell_grads[row] + j, cell_grad);
      float* to = gate_grads[row] + j;
      store_first(to, grad.input, used);
      store_first(to + hidden, grad.forget, used);
      store_first(to + 2 * hidden, grad.candidate, used);
      store_first(to + 3 * hidden, grad.output, used);
    });
  }
}

// to (rows, columns) = transpose(from)
void write_transposed(Rows from, int rows, int columns, float* to) {
  transpose(from.data, from.stride, columns, rows, to, columns);
}

}  // namespace

Rows take_rows(Arena& arena, int64_t rows, int width) {
  // An odd number of cache lines keeps the rows of a power-of-two width from falling into the same few cache sets.
  constexpr int kLine = 16;
  const int64_t stride = (ceil_div(width, kLine) | (width > 8 * kLine)) * kLine;
  return {arena.take(rows * stride + kLanes), stride};
}

void read_input(float* to, const float* from, int count) {
  for_each_vector(count, [&](int j, int used) { store_first(to + j, inf_to_nan(load_first(from + j, used)), used); });
}

LstmTape::LstmTape(Arena& arena, const GaussianLstm<const float>& net, int64_t sequences, int64_t steps)
    : inputs(take_rows(arena, sequences * steps, net.inputs)),
      gates(take_rows(arena, sequences * steps, 4 * net.hidden)),
      squashed_cell(take_rows(arena, sequences * steps, net.hidden)),
      hidden(take_rows(arena, sequences * (steps + 1), net.hidden)),
      cell(take_rows(arena, sequences * (steps + 1), net.hidden)) {}

LstmTape LstmTape::from(int64_t row) const {
  LstmTape rest = *this;
  Rows* const fields[] = {&rest.inputs, &rest.gates, &rest.squashed_cell, &rest.hidden, &rest.cell};
  for (Rows* field : fields) *field = field->from(row);
  return rest;
}

void LstmTape::rewind(Chunk chunk) const {
  copy(hidden[0], hidden[chunk.rows()], chunk.sequences * hidden.stride);
  copy(cell[0], cell[chunk.rows()], chunk.sequences * cell.stride);
}

HeadTape::HeadTape(Arena& arena, const GaussianLstm<const float>& net, int64_t rows)
    : units(take_rows(arena, rows, net.head)), outputs(take_rows(arena, rows, 2 * net.outputs)) {}

HeadTape HeadTape::from(int64_t row) const {
  HeadTape rest = *this;
  rest.units = units.from(row);
  rest.outputs = outputs.from(row);
  return rest;
}

ChunkGrads::ChunkGrads(Arena& arena, const GaussianLstm<const float>& net, int sequences, int rows)
    : outputs(take_rows(arena, rows, 2 * net.outputs)),
      units(take_rows(arena, rows, net.head)),
      gates(take_rows(arena, rows, 4 * net.hidden)),
      carried(take_rows(arena, rows, net.hidden + net.inputs)),
      cell(take_rows(arena, sequences, net.hidden)) {}

void ChunkGrads::reset(int sequences) const {
  fill(carried.data, 0.0f, sequences * carried.stride);
  fill(cell.data, 0.0f, sequences * cell.stride);
}

WeightGrads::WeightGrads(Arena& arena, const GaussianLstm<const float>& net) {
  const int64_t start = arena.bytes();
  input = take_rows(arena, net.inputs, 4 * net.hidden);
  recurrent = take_rows(arena, net.hidden, 4 * net.hidden);
  gate_bias = take_rows(arena, 1, 4 * net.hidden);
  head = take_rows(arena, net.hidden, net.head);
  head_bias = take_rows(arena, 1, net.head);
  output = take_rows(arena, 2 * net.outputs, net.head);
  output_bias = take_rows(arena, 1, 2 * net.outputs);
  floats = (arena.bytes() - start) / sizeof(float);
}

void WeightGrads::clear() const { fill(input.data, 0.0f, floats); }

void WeightGrads::add(const WeightGrads& other) const {
  for (int64_t i = 0; i < floats; i += kLanes) store(input.data + i, load(input.data + i) + load(other.input.data + i));
}

void WeightGrads::write(const GaussianLstm<float>& to) const {
  const int gates = 4 * to.hidden;
  write_transposed(input, gates, to.inputs, to.input_weight);
  write_transposed(recurrent, gates, to.hidden, to.recurrent_weight);
  copy(to.input_bias, gate_bias.data, gates);
  copy(to.recurrent_bias, gate_bias.data, gates);
  write_transposed(head, to.head, to.hidden, to.head_weight);
  copy(to.head_bias, head_bias.data, to.head);
  for (int64_t i = 0; i < 2 * to.outputs; ++i) copy(to.output_weight + i * to.head, output[i], to.head);
  copy(to.output_bias, output_bias.data, 2 * to.outputs);
}

Network::Network(Arena& arena, const GaussianLstm<const float>& net, Gradients gradients)
    : net_(net), gradients_(gradients) {
  const int gates = 4 * net.hidden, outputs = 2 * net.outputs;
  input_ = reserve(arena, net.inputs, gates);
  recurrent_ = reserve(arena, net.hidden, gates);
  head_ = reserve(arena, net.hidden, net.head);
  output_ = reserve(arena, net.head, outputs);
  gate_bias_ = arena.take(padded(gates));
  gate_gain_ = arena.take(padded(gates));
  head_bias_ = arena.take(padded(net.head));
  output_bias_ = arena.take(padded(outputs));
  if (gradients == Gradients::kNone) return;
  const int carried = net.hidden + (gradients == Gradients::kWeightsAndInputs ? net.inputs : 0);
  recurrent_back_ = reserve(arena, gates, lesser(carried, padded(net.hidden)));
  input_back_ = reserve(arena, gates, carried - recurrent_back_.width);
  head_back_ = reserve(arena, net.head, net.hidden);
  output_back_ = reserve(arena, outputs, net.head);
  if (recurrent_back_.width > net.hidden) joined_ = arena.take(int64_t{gates} * recurrent_back_.width);
}

void Network::pack_weights() {
  const int gates = 4 * net_.hidden;
  pack_into(input_, net_.input_weight, 1, net_.inputs);
  pack_into(recurrent_, net_.recurrent_weight, 1, net_.hidden);
  pack_into(head_, net_.head_weight, 1, net_.hidden);
  pack_into(output_, net_.output_weight, 1, net_.head);
  for (int j = 0; j < padded(gates); ++j) {
    gate_bias_[j] = j < gates ? net_.input_bias[j] + net_.recurrent_bias[j] : 0.0f;
    gate_gain_[j] = gate_gain(j / net_.hidden);
  }
  copy_padded(head_bias_, net_.head_bias, net_.head);
  copy_padded(output_bias_, net_.output_bias, 2 * net_.outputs);
  if (gradients_ == Gradients::kNone) return;

  const int width = recurrent_back_.width, spare = width - net_.hidden;
  for (int64_t k = 0; spare > 0 && k < gates; ++k) {
    copy(joined_ + k * width, net_.recurrent_weight + k * net_.hidden, net_.hidden);
    copy(joined_ + k * width + net_.hidden, net_.input_weight + k * net_.inputs, spare);
  }
  pack_into(recurrent_back_, spare > 0 ? joined_ : net_.recurrent_weight, width, 1);
  pack_into(input_back_, net_.input_weight + spare, net_.inputs, 1);
  pack_into(head_back_, net_.head_weight, net_.hidden, 1);
  pack_into(output_back_, net_.output_weight, net_.head, 1);
}

void Network::lstm_forward(const LstmTape& tape, Chunk chunk) const {
  multiply_rows(chunk.rows(), tape.inputs, input_, gate_bias_, tape.gates);
  for (int row = 0; row < chunk.rows(); row += chunk.sequences) {
    const LstmTape step = tape.from(row);
    multiply(chunk.sequences, step.hidden.data, step.hidden.stride, recurrent_, step.gates.data, step.gates.stride,
             step.gates.data, step.gates.stride);
    activate_gates(step.gates, chunk.sequences, 4 * net_.hidden, gate_gain_);
    step_cells(step, chunk.sequences, net_.hidden);
  }
}

void Network::head_forward(Rows hidden, const HeadTape& tape, int rows) const {
  const Rows units = tape.units;
  const int width = net_.head;
  multiply_rows(rows, hidden, head_, head_bias_, units);
  for (int row = 0; row < rows; ++row) {
    for (int j = 0; j < width; j += kLanes) store(units[row] + j, greater(load(units[row] + j), Vec{}));
  }
  multiply_rows(rows, units, output_, output_bias_, tape.outputs);
}

void Network::head_backward(Rows hidden, const HeadTape& tape, int rows, const ChunkGrads& grads, Rows hidden_grads,
                            const WeightGrads& sums) const {
  const Rows units = tape.units, unit_grads = grads.units;
  const int width = net_.head;
  add_outer_products(rows, grads.outputs, 2 * net_.outputs, units, width, sums.output);
  add_column_sums(rows, grads.outputs, 2 * net_.outputs, sums.output_bias.data);
  multiply_rows(rows, grads.outputs, output_back_, nullptr, unit_grads);
  for (int row = 0; row < rows; ++row) {
    for (int j = 0; j < width; j += kLanes) {
      store(unit_grads[row] + j, load(units[row] + j) <= Vec{} ? Vec{} : load(unit_grads[row] + j));
    }
  }
  add_outer_products(rows, hidden, net_.hidden, unit_grads, width, sums.head);
  add_column_sums(rows, unit_grads, width, sums.head_bias.data);
  multiply_rows(rows, unit_grads, head_back_, nullptr, hidden_grads);
}

void Network::lstm_backward(const LstmTape& tape, Chunk chunk, Rows hidden_grads, const ChunkGrads& grads,
                            const WeightGrads& sums) const {
  const int rows = chunk.rows(), gates = 4 * net_.hidden;
  // The later chunk's first step left its result in the first rows.
  for (int row = rows - chunk.sequences, next = 0; row >= 0; next = row, row -= chunk.sequences) {
    step_cells_back(tape.from(row), chunk.sequences, net_.hidden, hidden_grads.from(row), grads.carried.from(next),
                    grads.cell, grads.gates.from(row));
    multiply_rows(chunk.sequences, grads.gates.from(row), recurrent_back_, nullptr, grads.carried.from(row));
  }
  multiply_rows(rows, grads.gates, input_back_, nullptr,
                {grads.carried.data + recurrent_back_.width, grads.carried.stride});
  add_outer_products(rows, tape.inputs, net_.inputs, grads.gates, gates, sums.input);
  add_outer_products(rows, tape.hidden, net_.hidden, grads.gates, gates, sums.recurrent);
  add_column_sums(rows, grads.gates, gates, sums.gate_bias.data);
}

}  // namespace TX_ISA
}  // namespace tx::cpu
