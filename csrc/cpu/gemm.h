// Products of a few rows with a packed matrix, on one thread.
//
// Every output is summed over k in ascending order, whatever the tile it falls in, so a row's result does not depend on
// the other rows. Vectors run along the outputs, which keeps single rows efficient.
#pragma once

#include "cpu/simd.h"

namespace tx::cpu {
inline namespace TX_ISA {

// The register tile: 24 accumulators where there are 32 vector registers, 12 where there are 16.
constexpr int kTileRows = 6;
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kTileVecs = 4;
#else
constexpr int kTileVecs = 2;
#endif

// A depth x width matrix, its columns padded with zeros to whole vectors and cut into panels of nearly equal width.
// Panels lie one after another, each in row-major order.
struct PackedMatrix {
  const float* data;
  int depth, width;
};

TX_INLINE int64_t packed_size(int depth, int width) { return int64_t{depth} * padded(width); }

// Calls `body(first column, vectors)` for each panel.
template <class Body>
TX_INLINE void for_each_panel(int width, Body body) {
  int vecs_left = ceil_div(width, kLanes), column = 0;
  for (int panels = ceil_div(vecs_left, kTileVecs); panels > 0; --panels) {
    const int vecs = ceil_div(vecs_left, panels);
    body(column, vecs);
    column += vecs * kLanes;
    vecs_left -= vecs;
  }
}

// The columns of one of `parts` runs of whole panels. A run is laid out as a packed matrix of its own width would be.
struct Columns {
  int first, count;
};

TX_INLINE Columns panel_run(int width, int part, int parts) {
  const int vecs = ceil_div(width, kLanes), panels = ceil_div(vecs, kTileVecs);
  const auto start = [&](int64_t n) {
    const int panel = static_cast<int>(panels * n / parts);
    return lesser(width, kLanes * (panel * (vecs / panels) + lesser(panel, vecs % panels)));
  };
  return {start(part), start(part + 1) - start(part)};
}

// Writes the transpose of a rows x columns matrix.
void transpose(const float* from, int64_t from_stride, int rows, int columns, float* to, int64_t to_stride);

// Packs the matrix whose element (k, j) is source[k * depth_stride + j * width_stride].
PackedMatrix pack(const float* source, int depth, int width, int64_t depth_stride, int64_t width_stride, float* to);

// c = start + a b, for `rows` rows of a. Rows of `start` and c hold padded(b.width) floats. `start` may be null (zero),
// one row with `start_stride` 0 (a bias), or c itself.
void multiply(int rows, const float* a, int64_t a_stride, PackedMatrix b, const float* start, int64_t start_stride,
              float* c, int64_t c_stride);

// c += transpose(a) b, for a of depth x rows and b of depth x padded(width), neither packed. The product is summed
// before it is added, so that its small terms are not rounded away once c has grown over many calls.
void add_transposed_product(int depth, int rows, int width, const float* a, int64_t a_stride, const float* b,
                            int64_t b_stride, float* c, int64_t c_stride);

}  // namespace TX_ISA
}  // namespace tx::cpu
