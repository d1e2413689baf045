#include "cpu/gemm.h"

#include "cpu/tiles.h"

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

struct FloatPanel : PanelOperands<float> {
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

#ifdef __AVX512F__
// For a panel whose last vector is at least half padding. Zen 4 runs a 512-bit multiply-add as two halves, so leaving
// one out saves a few percent of the time at widths such as 50 and 100. The results are the same.
struct ShortPanel : FloatPanel {
  static constexpr bool kShortLast = true;

  TX_INLINE __m256 begin_last(int row, int v) const { return low_half(begin(row, v)); }
  static TX_INLINE __m256 add_last(Vec left, Vec right, __m256 total) {
    return _mm256_fmadd_ps(low_half(left), low_half(right), total);
  }
  TX_INLINE void end_last(int row, int v, __m256 total) const {
    end(row, v, _mm512_insertf32x8(begin(row, v), total, 0));
  }
  static TX_INLINE __m256 low_half(Vec v) { return __m256{v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]}; }
};
#endif

TX_INLINE void run_panel(const FloatPanel& panel, int rows, int vecs, [[maybe_unused]] int columns_left) {
#ifdef __AVX512F__
  if (columns_left <= vecs * kLanes - kLanes / 2) return multiply_panel(ShortPanel{panel}, rows, vecs);
#endif
  multiply_panel(panel, rows, vecs);
}

TX_INLINE void transpose_four_by_four(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  using Quad = float __attribute__((vector_size(16)));
  Quad q[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) __builtin_memcpy(q + i, from + i * from_stride, sizeof(Quad));
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  const Quad a = low(q[0], q[2]), b = low(q[1], q[3]), c = high(q[0], q[2]), d = high(q[1], q[3]);
  const Quad columns[4] = {low(a, b), high(a, b), low(c, d), high(c, d)};
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) __builtin_memcpy(to + i * to_stride, columns + i, sizeof(Quad));
}

}  // namespace

void transpose(const float* from, int64_t from_stride, int rows, int columns, float* to, int64_t to_stride) {
  constexpr int kLine = 16;  // Taking this many rows together writes whole cache lines.
  const int whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (int first = 0; first < whole_rows; first += kLine) {
    for (int j = 0; j < whole_columns; j += 4) {
      for (int i = first; i < lesser(first + kLine, whole_rows); i += 4) {
        transpose_four_by_four(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
      }
    }
  }
  for (int i = 0; i < rows; ++i) {
    for (int j = i < whole_rows ? whole_columns : 0; j < columns; ++j)
      to[j * to_stride + i] = from[i * from_stride + j];
  }
}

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
    if (depth_stride == 1) return transpose(from, width_stride, used, depth, panel, span);
    for (int k = 0; k < depth; ++k) {
      for (int j = 0; j < used; ++j) panel[int64_t{k} * span + j] = from[k * depth_stride + j * width_stride];
    }
  });
  return {to, depth, width};
}

void multiply(int rows, const float* a, int64_t a_stride, PackedMatrix b, const float* start, int64_t start_stride,
              float* c, int64_t c_stride) {
  for_each_panel(b.width, [&](int column, int vecs) {
    run_panel(FloatPanel{{b.depth, a, a_stride, 1, b.data + int64_t{column} * b.depth, vecs * kLanes},
                         start ? start + column : nullptr,
                         start_stride,
                         c + column,
                         c_stride},
              rows, vecs, b.width - column);
  });
}

void add_transposed_product(int depth, int rows, int width, const float* a, int64_t a_stride, const float* b,
                            int64_t b_stride, float* c, int64_t c_stride) {
  for_each_panel(width, [&](int column, int vecs) {
    run_panel(FloatPanel{{depth, a, 1, a_stride, b + column, b_stride}, nullptr, 0, c + column, c_stride, true}, rows,
              vecs, width - column);
  });
}

}  // namespace TX_ISA
}  // namespace tx::cpu
