// Matrix products in 16-bit integers: twice the speed of float32, and half the memory traffic.
//
// Each row of the left matrix and each column of the right is scaled to a Euclidean length just under 2^15. By the
// Cauchy-Schwarz inequality no sum then leaves 32 bits, and its error is about 4e-4 of its typical size.
#pragma once

#include "cpu/arena.h"
#include "cpu/gemm.h"

namespace tx::cpu {
inline namespace TX_ISA {

// Laid out like a PackedMatrix whose words hold the two numbers at depths 2k and 2k + 1.
struct QuantizedMatrix {
  int32_t* words;
  float* units;  // [padded(width)]: what 1 stands for in each column.
  int depth, width;
};

// Whether this CPU multiplies integers faster than floats.
bool has_fast_integers();

// Whether it does, and a matrix is large enough to repay the conversions.
bool is_worth_quantizing(int depth, int width);

TX_INLINE QuantizedMatrix take_quantized(Arena& arena, int depth, int width) {
  return {arena.take<int32_t>(packed_size(ceil_div(depth, 2), width)), arena.take(padded(width)), depth, width};
}

void quantize(PackedMatrix from, QuantizedMatrix to);

// The twin of the product in gemm.h, for at most kRowsAtOnce rows of padded(b.depth) floats, which it converts into
// `words`, [rows, padded(b.depth) / 2].
constexpr int kRowsAtOnce = 48;

void multiply_rows(int rows, const float* a, int64_t a_stride, int32_t* words, const QuantizedMatrix& b,
                   const float* start, int64_t start_stride, float* c, int64_t c_stride);

// The twins for any number of rows. They convert their operands on the stack, which limits their sizes.
constexpr int kMaxQuantizedDepth = 256, kMaxTransposedDepth = 144, kMaxTransposedRows = 192;

void multiply(int rows, const float* a, int64_t a_stride, const QuantizedMatrix& b, const float* start,
              int64_t start_stride, float* c, int64_t c_stride);

// Rows of a hold padded(rows) floats.
void add_quantized_transposed_product(int depth, int rows, int width, const float* a, int64_t a_stride, const float* b,
                                      int64_t b_stride, float* c, int64_t c_stride);

}  // namespace TX_ISA
}  // namespace tx::cpu
