#include "cpu/weights.h"

#include "cpu/projection.h"

namespace tx::cpu {
namespace {

void pack_forward(const PackParams& params, int i, const Weights& to) {
  const Op& op = params.program.ops[i];
  const float* weight = params.weights[i];
  if (to.bias) pack(params.biases[i], 1, op.width, 0, 1, to.bias);
  if (op.kind == OpKind::kConstant) {
    for (int64_t s = 0; s < op.sites; ++s)
      pack(weight + s * op.width, 1, op.width, 0, 1, to.forward + s * padded(op.width));
  } else if (op.kind == OpKind::kSparse) {
    const int32_t* blocks = params.blocks[i];
    pack(to.sparse, op.entries, blocks, blocks + op.entries, weight, params.program.ops[op.input].width);
  } else if (to.forward) {
    const int depth = op.kind == OpKind::kDense ? params.program.ops[op.input].width : 1;
    pack(weight, depth, op.width, 1, depth, to.forward);
  }
}

void pack_backward(const PackParams& params, int i, const Weights& to) {
  const Op& op = params.program.ops[i];
  if (to.sparse_backward.starts) {
    const int32_t* blocks = params.blocks[i];
    pack(to.sparse_backward, op.entries, blocks + op.entries, blocks, params.weights[i], op.width);
  } else if (to.backward) {
    const int depth = params.program.ops[op.input].width;
    pack(params.weights[i], op.width, depth, depth, 1, to.backward);
  }
}

}  // namespace

template <>
int64_t packed_program_size<kIsa>(const Program& program) {
  Arena counter;
  for (int i = 0; i < program.count; ++i) take_weights(counter, program, program.ops[i]);
  return counter.bytes() / sizeof(float);
}

template <>
int64_t quantize_program<kIsa>(const Program& program) {
  Arena floats(program.packed), integers(program.quantized);
  for (int i = 0; i < program.count; ++i) {
    Weights w = take_weights(floats, program, program.ops[i]);
    take_quantized_weights(integers, program, program.ops[i], w);
    const QuantizedMatrix forward = w.quantized, backward = w.quantized_backward;
    if (forward.words) quantize({w.forward, forward.depth, forward.width}, forward);
    if (backward.words) quantize({w.backward, backward.depth, backward.width}, backward);
  }
  return integers.bytes();
}

template <>
void pack_program<kIsa>(const PackParams& params, int threads) {
  const Program& program = params.program;
  // Workers take turns at the matrices: the forward and the backward one of each operation.
  Tickets tickets;
  for_each_worker(lesser(threads, 2 * program.count), [&](int) {
    Arena arena(program.packed);
    int64_t mine = tickets.take();
    for (int i = 0; i < program.count; ++i) {
      const Weights to = take_weights(arena, program, program.ops[i]);
      if (mine == 2 * i) pack_forward(params, i, to), mine = tickets.take();
      if (mine == 2 * i + 1) pack_backward(params, i, to), mine = tickets.take();
    }
  });
}

}  // namespace tx::cpu
