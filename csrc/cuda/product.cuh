// The product of a block's rows, in shared memory, with a packed matrix.
//
// A thread holds a register tile of up to 16 rows by 4 columns, and reads both operands as float4 "quads". A matrix
// with too few columns to occupy the block is also cut into slices along its depth, which neighbouring lanes sum and
// then combine. The slices follow from the matrix's shape alone, so a row's result does not depend on the size of its
// tile.
#pragma once

#include "core/math.h"
#include "cuda/runtime.cuh"

namespace tx::cuda {

constexpr int kMaxThreads = 384;  // This leaves each 168 registers; with 128, the tallest register tile spills.
constexpr int kMaxRegisterRows = 16;

// Slice s takes the input quads s, s + slices, ... For its i-th, the weights from the quad's k-th input to output quad
// j are at `offset + (4 i + k) lanes() + j slices + s`, so that a warp reads 512 consecutive bytes.
struct alignas(16) PackedMatrix {
  int offset;  // In quads, from the start of the packed weights.
  int input_quads, output_quads;
  int log_slices;

  TX_INLINE int slices() const { return 1 << log_slices; }
  TX_INLINE int lanes() const { return output_quads << log_slices; }
  TX_INLINE int64_t quads() const { return int64_t{4} * ceil_div(input_quads, slices()) * lanes(); }

  // The weight from input k to output j.
  __device__ __forceinline__ float cell(const float4* packed, int k, int j) const {
    const int line = 4 * (k / 4 >> log_slices) + k % 4, lane = (j / 4 << log_slices) + (k / 4 & (slices() - 1));
    return reinterpret_cast<const float*>(packed + offset + line * lanes() + lane)[j % 4];
  }
};

// Every row of a tile has one record in shared memory. Operands are places in the records, counted in quads.
struct Product {
  const float4* packed;
  PackedMatrix matrix;
  int first_quad, quads;  // The output quads to compute. The first is written at `to`.
  int from, to;
  int bias;   // Where the biases to add are in `packed`; or -1.
  bool adds;  // Whether to add to what `to` holds, if there are no biases.
  int rows, stride;
};

__device__ __forceinline__ void add_scaled(float4& sum, float scale, const float4& v) {
  sum = make_float4(fmaf(scale, v.x, sum.x), fmaf(scale, v.y, sum.y), fmaf(scale, v.z, sum.z), fmaf(scale, v.w, sum.w));
}

__device__ __forceinline__ void add_partner(float4& sum, int bit) {
  sum.x += __shfl_xor_sync(kWholeWarp, sum.x, bit);
  sum.y += __shfl_xor_sync(kWholeWarp, sum.y, bit);
  sum.z += __shfl_xor_sync(kWholeWarp, sum.z, bit);
  sum.w += __shfl_xor_sync(kWholeWarp, sum.w, bit);
}

// Sums `count` input quads, `slices` apart, of rows that are `step` apart.
template <int kRows>
__device__ __forceinline__ void accumulate(float4 (&sums)[kRows], const float4* inputs, int step, int slices, int count,
                                           const float4* weights, int lanes) {
  // The next weights are fetched while these are used, since they may come from the second-level cache.
  float4 next[4] = {weights[0], weights[lanes], weights[2 * lanes], weights[3 * lanes]};
#pragma unroll 1
  for (; count > 0; --count, inputs += slices) {
    const float4 now[4] = {next[0], next[1], next[2], next[3]};
    if (count > 1) weights += 4 * lanes;
#pragma unroll
    for (int k = 0; k < 4; ++k) next[k] = weights[k * lanes];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float4 input = inputs[r * step];
      add_scaled(sums[r], input.x, now[0]);
      add_scaled(sums[r], input.y, now[1]);
      add_scaled(sums[r], input.z, now[2]);
      add_scaled(sums[r], input.w, now[3]);
    }
  }
}

template <int kRows>
__device__ __forceinline__ void multiply_rows(const Product& p) {
  const PackedMatrix& m = p.matrix;
  // A thread's rows are `groups` apart. Threads of one warp then read adjacent records, which start in different banks.
  const int groups = p.rows / kRows, step = groups * p.stride, lanes = p.quads << m.log_slices;
  for (int item = threadIdx.x; item < round_up(groups * lanes, kWarp); item += blockDim.x) {
    const int group = item / lanes, lane = item % lanes, slice = lane & (m.slices() - 1);
    float4* const record = shared_memory<float4>() + group * p.stride;
    float4 sums[kRows] = {};
    if (group < groups) {
      const int count = (m.input_quads - slice + m.slices() - 1) >> m.log_slices;
      const float4* weights = p.packed + m.offset + (p.first_quad << m.log_slices) + lane;
      accumulate(sums, record + p.from + slice, step, m.slices(), count, weights, m.lanes());
    }
#pragma unroll 1
    for (int bit = 1; bit < m.slices(); bit *= 2) {
#pragma unroll
      for (int r = 0; r < kRows; ++r) add_partner(sums[r], bit);
    }
    if (group >= groups) continue;
    const int quad = lane >> m.log_slices;
    const float4 b = p.bias < 0 ? float4{} : p.packed[p.bias + p.first_quad + quad];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if ((r & (m.slices() - 1)) != slice) continue;
      float4& out = record[r * step + p.to + quad];
      const float4 s = sums[r], start = p.adds ? out : b;
      out = make_float4(s.x + start.x, s.y + start.y, s.z + start.z, s.w + start.w);
    }
  }
}

// `multiply` takes rows in powers of two up to its tallest register tile, and then in multiples of that.
TX_INLINE int height_for(int rows) {
  int height = 1;
  while (height < rows && height < kMaxRegisterRows) height *= 2;
  return round_up(rows, height);
}

// All threads of the block call this. The rows are as many as `height_for` can return.
__device__ __forceinline__ void multiply(const Product& p) {
  // Taller register tiles reuse each weight more; shorter ones are chosen while they put idle threads to work.
  int rows = lesser(p.rows, kMaxRegisterRows);
  const int cells = p.rows * (p.quads << p.matrix.log_slices);
  while (rows > 1 && 2 * cells <= rows * static_cast<int>(blockDim.x)) rows /= 2;
  switch (rows) {
    case 16:
      return multiply_rows<16>(p);
    case 8:
      return multiply_rows<8>(p);
    case 4:
      return multiply_rows<4>(p);
    case 2:
      return multiply_rows<2>(p);
    default:
      return multiply_rows<1>(p);
  }
}

}  // namespace tx::cuda
