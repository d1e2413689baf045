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

// The low 16 bits hold x rounded to the nearest integer, because adding 1.5 * 2^23 leaves no room for a fraction.
TX_INLINE BitVec rounded(Vec x) { return (BitVec)(x + 12582912.0f); }

// Turns a row into 16-bit integers in place, and leaves their unit in its last float.
TX_INLINE void quantize_row(float* row, int depth) {
  const int last = padded(depth) - kLanes;
  store(row + last, keep_first(load(row + last), depth - last));
  Vec even{}, odd{};
  for (int k = 0; k <= last; k += kLanes) {
    const Vec v = load(row + k), next = multiply_add(v, v, even);
    even = odd;
    odd = next;
  }
  const float unit = Math<float>::sqrt(sum(even + odd)) / kLength, scale = unit > 0 ? 1 / unit : 0;
  for (int k = 0; k <= last; k += kLanes) {
    const ShortVec narrow = __builtin_convertvector(rounded(load(row + k) * scale), ShortVec);
    __builtin_memcpy(row + k / 2, &narrow, sizeof narrow);
  }
  row[last + kLanes - 1] = unit;
}

struct IntegerPanel : Operands<int32_t> {
  const float *row_units, *column_units, *bias;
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
    const Vec unit = row_units[row * a_row] * load(column_units + v * kLanes);
    const Vec start = bias ? load(bias + v * kLanes) : Vec{};
    store(c + row * c_stride + v * kLanes, multiply_add(__builtin_convertvector(total, Vec), unit, start));
  }
};

}  // namespace

bool is_worth_quantizing(int depth, int width) {
#if defined(__AVX512F__)
  const bool faster = __builtin_cpu_supports("avx512vnni");
#elif defined(__SSE2__)
  const bool faster = true;
#else
  const bool faster = false;
#endif
  return faster && depth >= 64 && width >= 64;
}

void quantize(PackedMatrix from, QuantizedMatrix to) {
  for_each_panel(from.width, [&](int column, int vecs) {
    const int64_t span = vecs * kLanes;
    for (int v = 0; v < vecs; ++v) {
      const float* source = from.data + int64_t{column} * from.depth + v * kLanes;
      int32_t* words = to.words + int64_t{column} * ceil_div(from.depth, 2) + v * kLanes;
      Vec squares{};
      for (int k = 0; k < from.depth; ++k) squares += load(source + k * span) * load(source + k * span);
      const Vec unit = Math<Vec>::sqrt(squares) / kLength, scale = unit > 0 ? 1 / unit : Vec{};
      store(to.units + column + v * kLanes, unit);
      for (int k = 0; k < from.depth; k += 2) {
        const Vec second = k + 1 < from.depth ? load(source + (k + 1) * span) : Vec{};
        const BitVec pair = (rounded(load(source + k * span) * scale) & 0xffffu) | rounded(second * scale) << 16;
        __builtin_memcpy(words + k / 2 * span, &pair, sizeof pair);
      }
    }
  });
}

void multiply(int rows, float* a, const QuantizedMatrix& b, const float* bias, float* c) {
  const int64_t stride = padded(b.depth);
  for (int r = 0; r < rows; ++r) quantize_row(a + r * stride, b.depth);
  const int pairs = ceil_div(b.depth, 2);
  for_each_panel(b.width, [&](int column, int vecs) {
    const Operands<int32_t> operands{pairs, reinterpret_cast<int32_t*>(a),     stride,
                                     1,     b.words + int64_t{column} * pairs, vecs * kLanes};
    multiply_panel(IntegerPanel{operands, a + stride - 1, b.units + column, bias ? bias + column : nullptr, c + column,
                                padded(b.width)},
                   rows, vecs);
  });
}

}  // namespace TX_ISA
}  // namespace tx::cpu
