// Products of a chunk in shared memory, by the whole block. None has a barrier of its own.
#pragma once

#include "cuda/bottleneck_layout.cuh"

namespace tx::cuda::bottleneck {

__device__ __forceinline__ float4& quad(float* at) { return *reinterpret_cast<float4*>(at); }

__device__ __forceinline__ float4 read_only_quad(const float* at) { return __ldg(reinterpret_cast<const float4*>(at)); }

__device__ __forceinline__ void add_scaled(float4& total, float scale, float4 v) {
  total = {fmaf(scale, v.x, total.x), fmaf(scale, v.y, total.y), fmaf(scale, v.z, total.z), fmaf(scale, v.w, total.w)};
}

// Every thread copies the same float4s in either direction, so it reads back from the tape only what it wrote.
__device__ __forceinline__ void copy_quads(float* to, float* from, int floats) {
  constexpr int kInFlight = 4, kStep = 4 * kThreads;
  for (int first = 4 * thread_index(); first < floats; first += kInFlight * kStep) {
    float4 values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      values[i] = first + i * kStep < floats ? quad(from + first + i * kStep) : float4{};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kStep < floats) quad(to + first + i * kStep) = values[i];
    }
  }
}

// A warp covers 8 * kRows rows and 16 columns, so it reads each weight once, and a thread makes 4 * kRows sums.
template <int kRows, class Finish>
__device__ __forceinline__ void multiply_tiles(int rows, Rows a, const float* packed, Matrix b, bool with_bias,
                                               Finish finish) {
  constexpr int kWarps = kThreads / kWarp;
  const int lane = thread_index() % kWarp, slabs = ceil_div(rows, 8 * kRows);
  // The last warps start, since the first have the most to do in `add_outer_products`, which often runs alongside.
  for (int task = kWarps - 1 - thread_index() / kWarp; task < slabs * ceil_div(b.width, 16); task += kWarps) {
    const int first_row = task % slabs * 8 * kRows + lane / 4, column = task / slabs * 16 + lane % 4 * 4;
    if (column >= b.width || first_row >= rows) continue;
    const float4 bias = with_bias ? read_only_quad(packed + b.bias() + column) : float4{};
    float4 total[kRows];
    float* left[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      total[i] = bias;
      left[i] = a[lesser(first_row + 8 * i, rows - 1)];
    }
    const float* weights = packed + b.offset + column;
#pragma unroll(8 / kRows)
    for (int k = 0; k < b.depth; k += 4) {
      float4 right[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) right[j] = read_only_quad(weights + (k + j) * b.width);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float4 v = quad(left[i] + k);
        add_scaled(total[i], v.x, right[0]);
        add_scaled(total[i], v.y, right[1]);
        add_scaled(total[i], v.z, right[2]);
        add_scaled(total[i], v.w, right[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first_row + 8 * i < rows) finish(first_row + 8 * i, column, total[i]);
    }
  }
}

// Calls `finish(row, column, four sums)` over the product of `a` and `b`. A sum's order is the same in any tile.
template <class Finish>
__device__ __forceinline__ void multiply(int rows, Rows a, const float* packed, Matrix b, bool with_bias,
                                         Finish finish) {
  // The taller tile loads less for each multiply-add, but pays only when it still gives most warps work.
  if (rows > 32 && b.width > 64) {
    multiply_tiles<8>(rows, a, packed, b, with_bias, finish);
  } else {
    multiply_tiles<4>(rows, a, packed, b, with_bias, finish);
  }
}

struct StoreIn {
  Rows rows;

  __device__ __forceinline__ void operator()(int row, int column, float4 v) const { quad(rows[row] + column) = v; }
};

// The next two add to the block's own sums. An entry always belongs to the same thread, so they need no atomics.

// matrix += transpose(a) b, over `rows` rows. A thread makes an 8 x 4 tile.
__device__ __forceinline__ void add_outer_products(int rows, Rows a, Rows b, Matrix matrix) {
  const int quads = matrix.width / 4;
  for (int task = thread_index(); task < ceil_div(matrix.depth, 8) * quads; task += kThreads) {
    const int k = task / quads * 8, column = task % quads * 4;
    const bool whole = k + 8 <= matrix.depth;
    float4 total[8] = {};
#pragma unroll 4
    for (int row = 0; row < rows; ++row) {
      const float4 low = quad(a[row] + k), high = quad(a[row] + (whole ? k + 4 : k)), right = quad(b[row] + column);
      const float left[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) add_scaled(total[i], left[i], right);
    }
    // All the loads come first, so that their latencies overlap.
    float* first = progress().sums + matrix.offset + k * matrix.width + column;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!progress().fresh && (whole || i < 4)) add_scaled(total[i], 1.0f, quad(first + i * matrix.width));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (whole || i < 4) quad(first + i * matrix.width) = total[i];
    }
  }
}

// The gradient of the matrix's bias: the sums of b's columns.
__device__ __forceinline__ void add_column_sums(int rows, Rows b, Matrix matrix) {
  for (int column = thread_index(); column < matrix.width; column += kThreads) {
    float* to = progress().sums + matrix.bias() + column;
    const float before = progress().fresh ? 0.0f : *to;
    float total = 0.0f;
#pragma unroll 8
    for (int row = 0; row < rows; ++row) total += b[row][column];
    *to = before + total;
  }
}

}  // namespace tx::cuda::bottleneck
