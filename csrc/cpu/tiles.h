// The register tiling that all matrix products share.
#pragma once

#include "cpu/gemm.h"

namespace tx::cpu {
inline namespace TX_ISA {

// The operands of one panel's product, in 32-bit words. Word (i, k) of the left matrix is a[i * a_row + k * a_depth].
// A Panel derives from this, and adds its arithmetic on a vector type Total:
//
//   Total begin(row, vector);  static Total add(Total left, Total right, Total total);  void end(row, vector, Total);
//
// With kShortLast, a row's last vector goes through begin_last, add_last and end_last, on half a vector.
template <class Word>
struct PanelOperands {
  static constexpr bool kShortLast = false;

  int depth;
  const Word* a;
  int64_t a_row, a_depth;
  const Word* b;
  int64_t b_stride;
};

// Read as bytes, because integer words may lie in memory that held floats.
template <class Vector, class Word>
TX_INLINE Vector broadcast(const Word* from) {
  Word word;
  __builtin_memcpy(&word, from, sizeof word);
  return word - Vector{};
}

template <int kRows, int kVecs, class Panel>
TX_INLINE void tile(const Panel& p, int row) {
  using Total = decltype(p.begin(0, 0));
  constexpr int kWhole = kVecs - Panel::kShortLast;
  using Half = float __attribute__((vector_size(2 * kLanes)));
  Total total[kRows][kVecs];
  [[maybe_unused]] Half last[kRows];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int v = 0; v < kWhole; ++v) total[i][v] = p.begin(row + i, v);
    if constexpr (Panel::kShortLast) last[i] = p.begin_last(row + i, kWhole);
  }
  const auto *a = p.a + row * p.a_row, *b = p.b;
  for (int k = p.depth; k > 0; --k, a += p.a_depth, b += p.b_stride) {
    Total right[kVecs];
#pragma GCC unroll 8
    for (int v = 0; v < kVecs; ++v) __builtin_memcpy(&right[v], b + v * kLanes, sizeof(Total));
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Total left = broadcast<Total>(a + i * p.a_row);
#pragma GCC unroll 8
      for (int v = 0; v < kWhole; ++v) total[i][v] = Panel::add(left, right[v], total[i][v]);
      if constexpr (Panel::kShortLast) last[i] = Panel::add_last(left, right[kWhole], last[i]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int v = 0; v < kWhole; ++v) p.end(row + i, v, total[i][v]);
    if constexpr (Panel::kShortLast) p.end_last(row + i, kWhole, last[i]);
  }
}

// Covers the rows from `row` on with tiles of kRows, then the rest with one shorter tile.
template <int kRows, int kVecs, class Panel>
TX_INLINE void tiles(const Panel& p, int row, int rows) {
  // Two rows would leave too few accumulators to hide the latency of a multiply-add; 4 + 4 is faster than 6 + 2.
  for (; rows - row >= kRows && !(kRows > 4 && rows - row == 8); row += kRows) tile<kRows, kVecs>(p, row);
  if constexpr (kRows > 1) {
    if (row < rows) tiles<kRows - 1, kVecs>(p, row, rows);
  }
}

// The panel is passed by value, so that stores of results cannot alias its fields.
template <class Panel, int kVecs = kTileVecs>
void multiply_panel(const Panel p, int rows, int vecs) {
  if constexpr (kVecs > 1) {
    if (vecs < kVecs) return multiply_panel<Panel, kVecs - 1>(p, rows, vecs);
  }
  tiles<kTileRows, kVecs>(p, 0, rows);
}

}  // namespace TX_ISA
}  // namespace tx::cpu
