// The layout of a program's packed weights.
#pragma once

#include "core/operations.h"
#include "cpu/arena.h"
#include "cpu/gemm.h"
#include "cpu/quantized.h"
#include "cpu/sparse.h"

namespace tx::cpu {
inline namespace TX_ISA {

// One operation's share. What it does not need is null.
struct Weights {
  float *bias, *forward, *backward;
  SparseMatrix sparse, sparse_backward;
  QuantizedMatrix quantized, quantized_backward;
};

TX_INLINE bool passes_gradient(const Program& program, const Op& op) {
  return program.ops[op.input].slots.gradient >= 0;
}

// Lays out the next operation of `program.packed`.
TX_INLINE Weights take_weights(Arena& arena, const Program& program, const Op& op) {
  Weights w{};
  if (op.kind == OpKind::kConstant) {
    w.forward = arena.take(int64_t{op.sites} * padded(op.width));
  } else if (op.kind == OpKind::kDense) {
    const int depth = program.ops[op.input].width;
    w.bias = arena.take(padded(op.width)), w.forward = arena.take(packed_size(depth, op.width));
    if (passes_gradient(program, op)) w.backward = arena.take(packed_size(op.width, depth));
  } else if (op.kind == OpKind::kSparse) {
    w.sparse = take_sparse(arena, op, op);
    if (passes_gradient(program, op)) w.sparse_backward = take_sparse(arena, op, program.ops[op.input]);
  } else if (has_channel_weights(op.kind)) {
    w.bias = arena.take(padded(op.width)), w.forward = arena.take(padded(op.width));
  }
  return w;
}

// Lays out the next operation of `program.quantized`.
TX_INLINE void take_quantized_weights(Arena& arena, const Program& program, const Op& op, Weights& w) {
  if (op.kind != OpKind::kDense) return;
  const int depth = program.ops[op.input].width;
  if (!is_worth_quantizing(depth, op.width)) return;
  w.quantized = take_quantized(arena, depth, op.width);
  if (passes_gradient(program, op)) w.quantized_backward = take_quantized(arena, op.width, depth);
}

}  // namespace TX_ISA
}  // namespace tx::cpu
