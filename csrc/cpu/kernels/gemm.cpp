#include "cpu/gemm.h"

#include "cpu/tiles.h"

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

struct FloatPanel : Operands<float> {
  const float* start;
  int64_t start_stride;
  float* c;
  int64_t c_stride;
  bool adds_to_c = false;

  TX_INLINE Vec begin(int row, int v) const { return start ? load(start + row * start_stride + v * kLanes) : Vec{}; }
  static TX_INLINE Vec add(Vec left, Vec right, Vec total) { return multiply_add(left, right, total); }
  TX_INLINE void end(int row, int v, Vec total) const {
    float* to = c + row * c_stride + v * kLanes;
    store(to, adds_to_c ? load(to) + total : total);
  }
};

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
    multiply_panel(FloatPanel{{b.depth, a, a_stride, 1, b.data + int64_t{column} * b.depth, vecs * kLanes},
                              start ? start + column : nullptr,
                              start_stride,
                              c + column,
                              c_stride},
                   rows, vecs);
  });
}

void add_transposed_product(int depth, int rows, int width, const float* a, int64_t a_stride, const float* b,
                            int64_t b_stride, float* c, int64_t c_stride) {
  for_each_panel(width, [&](int column, int vecs) {
    multiply_panel(FloatPanel{{depth, a, 1, a_stride, b + column, b_stride}, nullptr, 0, c + column, c_stride, true},
                   rows, vecs);
  });
}

}  // namespace TX_ISA
}  // namespace tx::cpu
