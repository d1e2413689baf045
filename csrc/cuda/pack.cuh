// Where a program's operations and weights lie in `Program::packed` and `Program::quantized`.
#pragma once

#include <vector>

#include "cuda/half_product.cuh"
#include "cuda/projection.h"

namespace tx::cuda {

TX_INLINE int quads_of(int count) { return ceil_div(count, 4); }

// The packed weights start with one of these for each operation, so there is no limit on their number.
struct PackedOp {
  PackedMatrix forward, backward;  // Empty unless it is a kDense; `backward` also unless its input has a gradient.
  HalfMatrix half_forward, half_backward;
  Op op;
  int weight, bias;  // In quads, from the start of the packed weights. A kDense has its matrices in place of `weight`.
  int input_width, factor_width;
  int team;  // How many threads share the channels of a row.
};

struct Layout {
  std::vector<PackedOp> ops;
  int64_t quads;       // Offsets are only valid if this fits an int.
  int64_t half_quads;  // Of `Program::quantized`.
  int half_pitch;      // The greatest of its matrices'.
};

Layout lay_out(const Program& program);

}  // namespace tx::cuda
