#include <algorithm>
#include <stdexcept>

#include "cuda/bottleneck.h"
#include "cuda/bottleneck_layout.cuh"

namespace tx::cuda {
namespace bottleneck {
namespace {

constexpr int kMostRows = 64, kGoodRows = 32, kLeastRows = 8;

int padded_hidden(int hidden) {
  for (const int held : {kHeldSmall, kHeldMedium, kHeldLarge}) {
    if (hidden <= held) return held;
  }
  return round_up(hidden, 4);
}

// An odd number of float4s puts eight consecutive rows in different banks.
int stride_of(int width) { return 4 * (width / 4 | 1); }

Network sized(const NetworkSizes& net) {
  const int inputs = round_up(net.inputs, 4), hidden = padded_hidden(net.hidden), head = round_up(net.head, 4);
  const int gates = 4 * hidden, outputs = round_up(net.outputs, 4);
  Network n{};
  n.forward[kInput] = {0, inputs, gates};
  n.forward[kRecurrent] = {0, hidden, gates};
  n.forward[kHead] = {0, hidden, head};
  n.forward[kOutput] = {0, head, outputs};
  for (int i = 0; i < kLayers; ++i) n.backward[i] = {0, n.forward[i].width, n.forward[i].depth};
  n.inputs.stride = n.input_grads.stride = stride_of(inputs);
  n.hidden.stride = n.cell.stride = n.hidden_grads.stride = stride_of(hidden);
  n.carried_hidden.stride = n.carried_cell.stride = stride_of(hidden);
  n.gates.stride = stride_of(gates);
  n.units.stride = n.unit_grads.stride = stride_of(head);
  n.outputs.stride = stride_of(outputs);
  return n;
}

void place_weights(Layout& layout) {
  int at = 0;
  for (Network* net : {&layout.encoder, &layout.decoder}) {
    for (Matrix& matrix : net->forward) at = (matrix.offset = at) + (matrix.depth + 1) * matrix.width;
  }
  layout.forward_floats = at;
  for (Network* net : {&layout.encoder, &layout.decoder}) {
    for (Matrix& matrix : net->backward) at = (matrix.offset = at) + matrix.depth * matrix.width;
  }
  layout.packed_floats = at;
}

// The two networks take turns in the same buffers, and each head works where its LSTM's gates were.
void place_buffers(Layout& layout) {
  const int rows = layout.sequences * layout.chunk_steps;
  int at = round_up<int>(sizeof(Progress), 16) / sizeof(float), end = at;
  const auto share = [&](std::initializer_list<Rows Network::*> buffers, int count) {
    for (Network* net : {&layout.encoder, &layout.decoder}) {
      for (const auto buffer : buffers) {
        (net->*buffer).offset = at;
        end = std::max(end, at + count * (net->*buffer).stride);
      }
    }
    at = end;
  };
  share({&Network::inputs}, rows);
  share({&Network::hidden}, rows + layout.sequences);
  share({&Network::cell}, rows + layout.sequences);
  share({&Network::hidden_grads, &Network::input_grads}, rows);
  for (Network* net : {&layout.encoder, &layout.decoder}) {
    for (Rows* buffer : {&net->carried_hidden, &net->carried_cell}) {
      at = (buffer->offset = at) + layout.sequences * buffer->stride;
    }
  }
  for (Network* net : {&layout.encoder, &layout.decoder}) {
    int head_end = net->gates.offset = at;
    for (Rows* buffer : {&net->units, &net->outputs, &net->unit_grads}) {
      head_end = (buffer->offset = head_end) + rows * buffer->stride;
    }
    end = std::max({end, head_end, at + rows * net->gates.stride});
  }
  layout.shared_bytes = end * sizeof(float);
}

void place_tape(Layout& layout) {
  Network &encoder = layout.encoder, &decoder = layout.decoder;
  const int rows = layout.sequences * layout.chunk_steps;
  int at = 0;
  for (Rows* buffer : {&encoder.inputs, &encoder.gates, &encoder.units, &encoder.outputs, &decoder.inputs,
                       &decoder.gates, &decoder.hidden_grads}) {
    at = (buffer->taped = at) + rows * buffer->stride;
  }
  for (Rows* buffer : {&encoder.hidden, &encoder.cell, &decoder.hidden, &decoder.cell}) {
    at = (buffer->taped = at) + (rows + layout.sequences) * buffer->stride;
  }
  layout.slot_floats = at;
}

Layout with_chunk(const BottleneckModel& model, int sequences, int chunk_steps) {
  Layout layout{};
  layout.encoder = sized(model.encoder);
  layout.decoder = sized(model.decoder);
  layout.sequences = sequences;
  layout.chunk_steps = chunk_steps;
  place_buffers(layout);
  return layout;
}

}  // namespace

Layout lay_out(const BottleneckModel& model, int64_t count, int64_t steps, int device, int resident) {
  if (!bottleneck_fits(model, device))
    throw std::invalid_argument("the model is stacked, or too wide for shared memory");
  if (std::max(count, steps) > 1 << 30) throw std::invalid_argument("a GPU takes at most 2^30 sequences or steps");
  const Limits gpu = limits(device);
  const int64_t slots = gpu.multiprocessors * resident;
  const int share = gpu.shared_bytes / resident - 1024;  // The driver keeps a kilobyte of each block's.
  Layout layout{};
  for (int rows = kMostRows;; rows -= kLeastRows) {
    // Tiles grow only once every block has one. Four sequences keep a recurrence busy, and short ones fill the chunk.
    const int64_t most = std::clamp<int64_t>(rows / steps, 4, std::min(kMaxTileSequences, rows / 2));
    const int64_t rounds = std::max<int64_t>(ceil_div(count, slots * most), 1);
    const int sequences = int(std::max<int64_t>(ceil_div(count, slots * rounds), 1));
    layout = with_chunk(model, sequences, int(std::min<int64_t>(rows / sequences, steps)));
    if (layout.shared_bytes <= (rows > kGoodRows ? share : gpu.shared_bytes)) break;
  }
  layout.tiles = int(ceil_div<int64_t>(count, layout.sequences));
  layout.blocks = std::min(layout.tiles, layout.shared_bytes <= share ? int(slots) : gpu.multiprocessors);
  place_weights(layout);
  place_tape(layout);
  return layout;
}

}  // namespace bottleneck

bool bottleneck_fits(const BottleneckModel& model, int device) {
  // Far more than can fit, and small enough that no offset overflows.
  constexpr int kWidest = 1 << 14;
  for (const auto& net : {model.encoder, model.decoder}) {
    if (net.layers > 1) return false;
    if (std::max({net.inputs, 4 * std::min(net.hidden, kWidest), net.head, net.outputs}) > kWidest) return false;
  }
  return bottleneck::with_chunk(model, bottleneck::kLeastRows / 2, 2).shared_bytes <= limits(device).shared_bytes;
}

}  // namespace tx::cuda
