// A decoder as the kernels run it: a list of operations, each of which makes one value from earlier ones.
//
// For each job (one start of one row of the batch), a value is a matrix of `sites` rows of `width` channels. An MLP's
// values have one site; a field's have one for each query point, and a convolution's one for each pixel. An operand
// with one site is broadcast to all sites.
//
//   value = activation(kind(input, factor) + addend)
//
// The first operation is the latent, and the last is the output. thesis_ext/_ops/program.py describes programs in
// Python, and thesis_ext/projection/interpreter.py runs them in plain PyTorch.
#pragma once

#include "core/activations.h"

namespace tx {

// `Kind` in thesis_ext/_ops/program.py has the same members. docs/contributing.md says how to add one.
enum class OpKind : int32_t {
  kLatent,
  kContext,   // The numbers from `source` on in the row's context.
  kConstant,  // Its weights, [sites, width].
  kDense,     // weight [width, the input's width] * input + bias. The input has as many sites.
  // Each block of `count` channels is a weighted sum of the input's blocks, at any site. It has `entries` terms in all,
  // and no activation or addend. Only the CPU runs it.
  kSparse,
  // These are defined in core/operations.h.
  kScale,
  kSlice,
  kProduct,
  kNorm,
  kSoftmax,
};

// Where an operation's buffers lie in a job's record, as core/slots.h chose. Those that it lacks are at -1.
struct Slots {
  int64_t value;
  int64_t slopes;    // The activation's derivatives.
  int64_t gradient;  // Only a value that depends on the latent has one. The output's replaces its value.
  // Whether the backward pass first reaches an operand's gradient from here, and so must not add to what it holds. The
  // addend's is written before the others.
  bool first_to_addend, first_to_input, first_to_factor;
};

struct Op {
  OpKind kind;
  int sites, width;
  int input, factor, addend;  // Earlier operations, or -1.
  Activation activation;
  float parameter;  // The activation's.
  int source, target, count, entries;
  float epsilon;
  Slots slots;
};

struct Program {
  int count;
  const Op* ops;    // [count], in host memory.
  bool backward;    // Whether the slots and `packed` provide for a backward pass.
  float* packed;    // The weights and biases, in the layout of the device's `pack_program`.
  void* quantized;  // Large matrices in 16 bits, which are then used in place of `packed`'s; or null.

  TX_INLINE int inputs() const { return ops[0].width; }
  TX_INLINE int outputs() const { return ops[count - 1].sites * ops[count - 1].width; }
};

// The parts of each row's context that a program reads.
struct Context {
  const float* contexts;   // [rows, any], or null if it reads none.
  int64_t context_stride;  // 0 if all rows share one.

  TX_INLINE const float* of_row(int64_t row) const { return contexts + row * context_stride; }
};

}  // namespace tx
