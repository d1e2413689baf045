#include "cpu/gemm.h"

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

// One panel's product. Element (i, k) of the left matrix is a[i * a_row + k * a_depth].
struct Panel {
  int depth;
  const float* a;
  int64_t a_row, a_depth;
  const float* b;
  int64_t b_stride;
  const float* start;
  int64_t start_stride;
  float* c;
  int64_t c_stride;
  bool adds_to_c = false;
};

template <int kRows, int kVecs>
TX_INLINE void tile(const Panel& p, int row) {
  Vec total[kRows][kVecs];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int v = 0; v < kVecs; ++v) {
      total[i][v] = p.start ? load(p.start + (row + i) * p.start_stride + v * kLanes) : Vec{};
    }
  }
  const float *a = p.a + row * p.a_row, *b = p.b;
  for (int k = p.depth; k > 0; --k, a += p.a_depth, b += p.b_stride) {
    Vec right[kVecs];
#pragma GCC unroll 8
    for (int v = 0; v < kVecs; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vec left = splat(a[i * p.a_row]);
#pragma GCC unroll 8
      for (int v = 0; v < kVecs; ++v) total[i][v] = multiply_add(left, right[v], total[i][v]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int v = 0; v < kVecs; ++v) {
      float* to = p.c + (row + i) * p.c_stride + v * kLanes;
      store(to, p.adds_to_c ? load(to) + total[i][v] : total[i][v]);
    }
  }
}

// Covers the rows from `row` on with tiles of kRows, then the rest with one shorter tile.
template <int kRows, int kVecs>
TX_INLINE void tiles(const Panel& p, int row, int rows) {
  // Two rows would leave too few accumulators to hide the latency of a multiply-add; 4 + 4 is faster than 6 + 2.
  for (; rows - row >= kRows && !(kRows > 4 && rows - row == 8); row += kRows) tile<kRows, kVecs>(p, row);
  if constexpr (kRows > 1) {
    if (row < rows) tiles<kRows - 1, kVecs>(p, row, rows);
  }
}

// The panel is passed by value, so that stores to c cannot alias its fields.
template <int kVecs = kTileVecs>
void multiply_panel(const Panel p, int rows, int vecs) {
  if constexpr (kVecs > 1) {
    if (vecs < kVecs) return multiply_panel<kVecs - 1>(p, rows, vecs);
  }
  tiles<kTileRows, kVecs>(p, 0, rows);
}

}  // namespace

PackedMatrix pack(const float* source, int depth, int width, int64_t depth_stride, int64_t width_stride, float* to) {
  for_each_panel(width, [&](int column, int vecs) {
    const int span = vecs * kLanes, used = lesser(span, width - column);
    float* panel = to + int64_t{column} * depth;
    const float* from = source + column * width_stride;
    if (used < span) fill(panel, 0.0f, int64_t{depth} * span);
    if (width_stride == 1) {
      for (int k = 0; k < depth; ++k) copy(panel + int64_t{k} * span, from + k * depth_stride, used);
      return;
    }
    // A transpose: going through the depth in blocks keeps the lines being written in the first-level cache.
    constexpr int kBlock = 32;
    for (int first = 0; first < depth; first += kBlock) {
      const int last = lesser(first + kBlock, depth);
      for (int j = 0; j < used; ++j) {
        for (int k = first; k < last; ++k) panel[int64_t{k} * span + j] = from[k * depth_stride + j * width_stride];
      }
    }
  });
  return {to, depth, width};
}

void multiply(int rows, const float* a, int64_t a_stride, PackedMatrix b, const float* start, int64_t start_stride,
              float* c, int64_t c_stride) {
  for_each_panel(b.width, [&](int column, int vecs) {
    multiply_panel({b.depth, a, a_stride, 1, b.data + int64_t{column} * b.depth, vecs * kLanes,
                    start ? start + column : nullptr, start_stride, c + column, c_stride},
                   rows, vecs);
  });
}

void add_transposed_product(int depth, int rows, int width, const float* a, int64_t a_stride, const float* b,
                            int64_t b_stride, float* c, int64_t c_stride) {
  for_each_panel(width, [&](int column, int vecs) {
    multiply_panel({depth, a, 1, a_stride, b + column, b_stride, nullptr, 0, c + column, c_stride, true}, rows, vecs);
  });
}

}  // namespace TX_ISA
}  // namespace tx::cpu
