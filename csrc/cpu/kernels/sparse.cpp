#include "cpu/sparse.h"

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

using Term = SparseMatrix::Term;

// Calls `body(first term, end of the terms, result)` for each block.
template <class Body>
TX_INLINE void for_each_block(const SparseMatrix m, int first, int sites, float* to, Body body) {
  const int64_t stride = padded(m.blocks * m.block);
  const int32_t* start = m.starts + int64_t{first} * m.blocks;
  for (int site = first; site < first + sites; ++site) {
    float* result = to + site * stride;
    for (int b = 0; b < m.blocks; ++b, ++start, result += m.block) body(m.terms + start[0], m.terms + start[1], result);
  }
}

// Sums kVecs vectors of a block, of which the last has `used` lanes.
template <int kVecs>
TX_INLINE void sum_vectors(const Term* term, const Term* end, const float* from, float* to, int used, bool adds) {
  const auto lanes = [&](int v) { return v + 1 < kVecs ? kLanes : used; };
  Vec totals[kVecs];
#pragma GCC unroll 4
  for (int v = 0; v < kVecs; ++v) totals[v] = adds ? load_first(to + v * kLanes, lanes(v)) : Vec{};
  for (; term < end; ++term) {
    const float* source = from + term->offset;
#pragma GCC unroll 4
    for (int v = 0; v < kVecs; ++v) {
      totals[v] = multiply_add(splat(term->weight), load_first(source + v * kLanes, lanes(v)), totals[v]);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < kVecs; ++v) store_first(to + v * kLanes, totals[v], lanes(v));
}

template <int kVecs>
void multiply_blocks(const SparseMatrix& m, int first, int sites, const float* from, float* to, bool adds) {
  const int block = m.block, whole = block / (kVecs * kLanes) * (kVecs * kLanes);
  for_each_block(m, first, sites, to, [&](const Term* term, const Term* end, float* result) {
    for (int j = 0; j < whole; j += kVecs * kLanes) sum_vectors<kVecs>(term, end, from + j, result + j, kLanes, adds);
    for (int j = whole; j < block; j += kLanes) {
      sum_vectors<1>(term, end, from + j, result + j, lesser(kLanes, block - j), adds);
    }
  });
}

}  // namespace

void pack(const SparseMatrix& to, int entries, const int32_t* targets, const int32_t* sources, const float* weights,
          int source_width) {
  const int64_t count = int64_t{to.sites} * to.blocks;
  const int source_blocks = source_width / to.block;
  for (int64_t b = 0; b <= count; ++b) to.starts[b] = 0;
  for (int e = 0; e < entries; ++e) ++to.starts[targets[e]];
  for (int64_t b = 0; b < count; ++b) to.starts[b + 1] += to.starts[b];
  for (int e = entries - 1; e >= 0; --e) {
    const int offset = sources[e] / source_blocks * padded(source_width) + sources[e] % source_blocks * to.block;
    to.terms[--to.starts[targets[e]]] = {offset, weights[e]};
  }
}

void multiply(const SparseMatrix& matrix, int first, int sites, const float* from, float* to, bool adds) {
  if (matrix.block >= 4 * kLanes) return multiply_blocks<4>(matrix, first, sites, from, to, adds);
  if (matrix.block > 1) return multiply_blocks<2>(matrix, first, sites, from, to, adds);
  for_each_block(matrix, first, sites, to, [&](const Term* term, const Term* end, float* result) {
    float total = adds ? *result : 0.0f;
#pragma GCC unroll 1
    for (; term < end; ++term) total += term->weight * from[term->offset];
    *result = total;
  });
}

}  // namespace TX_ISA
}  // namespace tx::cpu
