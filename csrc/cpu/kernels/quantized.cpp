#include "cpu/quantized.h"

#include "cpu/tiles.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

using ShortVec = int16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kLength = 32000;

// The low 16 bits hold x * scale rounded to the nearest integer, since adding 1.5 * 2^23 leaves no room for a fraction.
TX_INLINE BitVec rounded(Vec x, Vec scale) { return (BitVec)multiply_add(x, scale, splat(12582912.0f)); }

// What 1 stands for, given a sum of squares. The addend covers those that underflowed, so nothing can overflow.
TX_INLINE Vec unit_of(Vec squares) { return Math<Vec>::sqrt(squares + 1e-34f) * (1 / kLength); }

TX_INLINE float sum_of_squares(const float* row, int depth) {
  const int last = padded(depth) - kLanes;
  const Vec tail = keep_first(load(row + last), depth - last);
  Vec even = tail * tail, odd{};
#pragma GCC unroll 2
  for (int k = 0; k < last; k += kLanes) {
    const Vec v = load(row + k), next = multiply_add(v, v, odd);
    odd = even;
    even = next;
  }
  return sum(even + odd);
}

// For at most kRowsAtOnce rows. Numbers past `depth` are arbitrary: each meets a zero of the other matrix, or is not
// read.
TX_INLINE void quantize_rows(int rows, int depth, const float* from, int64_t from_stride, int32_t* to,
                             int64_t to_stride, float* units) {
  alignas(64) float scales[kRowsAtOnce];
  store(scales + padded(rows) - kLanes, Vec{});
  for (int r = 0; r < rows; ++r) scales[r] = sum_of_squares(from + r * from_stride, depth);
  for (int r = 0; r < rows; r += kLanes) {
    const Vec unit = unit_of(load(scales + r));
    store(units + r, unit);
    store(scales + r, 1 / unit);
  }
  for (int r = 0; r < rows; ++r, from += from_stride, to += to_stride) {
    const Vec scale = splat(scales[r]);
    int32_t* words = to;
#pragma GCC unroll 2
    for (const float* next = from; next < from + depth; next += kLanes, words += kLanes / 2) {
      const ShortVec narrow = __builtin_convertvector(rounded(load(next), scale), ShortVec);
      __builtin_memcpy(words, &narrow, sizeof narrow);
    }
  }
}

// Converts `vecs` vectors of columns into words that pair each even row with the next.
void quantize_columns(int depth, int vecs, const float* from, int64_t from_stride, int32_t* to, int64_t to_stride,
                      float* units) {
  for (int j = 0; j < vecs * kLanes; j += kLanes) {
    const Vec squares =
        sum_down(from + j, from_stride, depth, [](Vec v, Vec total) { return multiply_add(v, v, total); });
    store(units + j, unit_of(squares));
  }
  for (int j = 0; j < vecs * kLanes; j += kLanes) {
    const Vec scale = 1 / load(units + j);
    const float* source = from + j;
    int32_t* words = to + j;
    const auto write = [&](Vec first, Vec second) {
      const BitVec pair = (rounded(first, scale) & 0xffffu) | rounded(second, scale) << 16;
      __builtin_memcpy(words, &pair, sizeof pair);
    };
    for (int k = depth / 2; k > 0; --k, source += 2 * from_stride, words += to_stride) {
      write(load(source), load(source + from_stride));
    }
    if (depth % 2) write(load(source), Vec{});
  }
}

struct IntegerPanel : PanelOperands<int32_t> {
  const float *row_units, *column_units, *start;
  int64_t start_stride;
  float* c;
  int64_t c_stride;

  TX_INLINE IntVec begin(int, int) const { return IntVec{}; }

  // In each lane, total + the products of the low halves and of the high halves.
  static TX_INLINE IntVec add(IntVec left, IntVec right, IntVec total) {
#if defined(__AVX512F__)
    // In assembly, so that the rest of this instruction set's code also runs on CPUs without VNNI.
    asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(left), "v"(right));
    return total;
#elif defined(__AVX2__)
    return total + (IntVec)_mm256_madd_epi16((__m256i)left, (__m256i)right);
#elif defined(__SSE2__)
    return total + (IntVec)_mm_madd_epi16((__m128i)left, (__m128i)right);
#else
    const auto low = [](IntVec v) { return (IntVec)((BitVec)v << 16) >> 16; };
    return total + low(left) * low(right) + (left >> 16) * (right >> 16);
#endif
  }

  TX_INLINE void end(int row, int v, IntVec total) const {
    const Vec unit = row_units[row] * load(column_units + v * kLanes);
    const Vec before = start ? load(start + row * start_stride + v * kLanes) : Vec{};
    store(c + row * c_stride + v * kLanes, multiply_add(__builtin_convertvector(total, Vec), unit, before));
  }
};

}  // namespace

bool has_fast_integers() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(__SSE2__)
  return true;
#else
  return false;
#endif
}

bool is_worth_quantizing(int depth, int width) {
  return has_fast_integers() && lesser(depth, width) >= 32 && int64_t{depth} * width >= 64 * 64;
}

void quantize(PackedMatrix from, QuantizedMatrix to) {
  for_each_panel(from.width, [&](int column, int vecs) {
    quantize_columns(from.depth, vecs, from.data + int64_t{column} * from.depth, vecs * kLanes,
                     to.words + int64_t{column} * ceil_div(from.depth, 2), vecs * kLanes, to.units + column);
  });
}

void multiply_rows(int rows, const float* a, int64_t a_stride, int32_t* words, const QuantizedMatrix& b,
                   const float* start, int64_t start_stride, float* c, int64_t c_stride) {
  const int64_t words_stride = padded(b.depth) / 2;
  alignas(64) float units[kRowsAtOnce];
  quantize_rows(rows, b.depth, a, a_stride, words, words_stride, units);
  const int pairs = ceil_div(b.depth, 2);
  for_each_panel(b.width, [&](int column, int vecs) {
    const PanelOperands<int32_t> operands{pairs,        words, words_stride, 1, b.words + int64_t{column} * pairs,
                                          vecs * kLanes};
    multiply_panel(IntegerPanel{operands, units, b.units + column, start ? start + column : nullptr, start_stride,
                                c + column, c_stride},
                   rows, vecs);
  });
}

void multiply(int rows, const float* a, int64_t a_stride, const QuantizedMatrix& b, const float* start,
              int64_t start_stride, float* c, int64_t c_stride) {
  alignas(64) int32_t words[kRowsAtOnce * kMaxQuantizedDepth / 2];
  for (int row = 0; row < rows; row += kRowsAtOnce) {
    multiply_rows(lesser(kRowsAtOnce, rows - row), a + row * a_stride, a_stride, words, b,
                  start ? start + row * start_stride : nullptr, start_stride, c + row * c_stride, c_stride);
  }
}

void add_quantized_transposed_product(int depth, int rows, int width, const float* a, int64_t a_stride, const float* b,
                                      int64_t b_stride, float* c, int64_t c_stride) {
  constexpr int kMaxPairs = kMaxTransposedDepth / 2, kSpan = kTileVecs * kLanes;
  alignas(64) int32_t left[kMaxPairs * kMaxTransposedRows], right[kMaxPairs * kSpan];
  alignas(64) float row_units[kMaxTransposedRows], column_units[kSpan];
  quantize_columns(depth, ceil_div(rows, kLanes), a, a_stride, left, padded(rows), row_units);
  for_each_panel(width, [&](int column, int vecs) {
    quantize_columns(depth, vecs, b + column, b_stride, right, vecs * kLanes, column_units);
    const PanelOperands<int32_t> operands{ceil_div(depth, 2), left, 1, padded(rows), right, vecs * kLanes};
    multiply_panel(IntegerPanel{operands, row_units, column_units, c + column, c_stride, c + column, c_stride}, rows,
                   vecs);
  });
}

}  // namespace TX_ISA
}  // namespace tx::cpu
