// A kSparse operation, or its transpose, on one job: the gathers and scatters of convolutions and resampling.
#pragma once

#include "core/program.h"
#include "cpu/arena.h"
#include "cpu/simd.h"

namespace tx::cpu {
inline namespace TX_ISA {

struct SparseMatrix {
  struct Term {
    int32_t offset;  // Of the source block, in floats from the job's first site.
    float weight;
  };

  int32_t* starts;  // [sites * blocks + 1]: where each block's terms begin.
  Term* terms;
  int sites, blocks, block;  // The result has `blocks` blocks of `block` channels at each site.
};

// The matrix of `op`, or its transpose, which makes a value shaped like `result`.
TX_INLINE SparseMatrix take_sparse(Arena& arena, const Op& op, const Op& result) {
  const int blocks = result.width / op.count;
  return {arena.take<int32_t>(int64_t{result.sites} * blocks + 1), arena.take<SparseMatrix::Term>(op.entries),
          result.sites, blocks, op.count};
}

// Sorts the terms by their targets, and keeps their order within each.
void pack(const SparseMatrix& to, int entries, const int32_t* targets, const int32_t* sources, const float* weights,
          int source_width);

// Writes, or adds to, the sites [first, first + sites) of one job's result.
void multiply(const SparseMatrix& matrix, int first, int sites, const float* from, float* to, bool adds);

}  // namespace TX_ISA
}  // namespace tx::cpu
