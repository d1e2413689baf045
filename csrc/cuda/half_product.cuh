// The product of a block's rows with a matrix in fp16, on the tensor cores, with sums in float32.
//
// The matrix is kept as diag(output scales) H diag(input scales), and each row gets a scale of its own. Scales are
// powers of two that bring the largest entry of every row and column under 2^15. So no finite number overflows, and the
// error of about 4e-4 does not depend on the scale of a decoder's activations.
//
// The weights are the tall operand of `wmma`, and the rows its 8 columns, so 8 rows cost what one does.
#pragma once

#include <mma.h>

#include "cuda/product.cuh"
#include "cuda/team.cuh"

namespace tx::cuda {

namespace wmma = nvcuda::wmma;

constexpr int kPanel = 32, kGroup = 8, kStep = 16;  // The outputs, the rows and the depth of one `mma_sync`.
constexpr float kHeadroom = 16384;                  // What a scale factor maps to in fp16.

using WeightFragment = wmma::fragment<wmma::matrix_a, kPanel, kGroup, kStep, __half, wmma::row_major>;
using RowFragment = wmma::fragment<wmma::matrix_b, kPanel, kGroup, kStep, __half, wmma::col_major>;
using SumFragment = wmma::fragment<wmma::accumulator, kPanel, kGroup, kStep, float>;

// Weights are stored as the fragments that `load_matrix_sync` made of them, whatever their layout, so that a warp reads
// one in two loads of 512 consecutive bytes.
struct StoredFragment {
  static constexpr int kQuads = 2 * kWarp;

  float4 low, high;

  static __device__ __forceinline__ StoredFragment read(const float4* from) {
    return {__ldg(from + threadIdx.x % kWarp), __ldg(from + kWarp + threadIdx.x % kWarp)};
  }

  __device__ __forceinline__ void write(float4* to) const {
    to[threadIdx.x % kWarp] = low, to[kWarp + threadIdx.x % kWarp] = high;
  }
};
static_assert(sizeof(StoredFragment) == sizeof(WeightFragment::x));

// The greatest power of two up to `largest`, or the nearest whose inverse is normal too.
__device__ __forceinline__ float scale_for(float largest) {
  return clamp(__uint_as_float(__float_as_uint(largest) & 0x7f800000u), 0x1p-126f, 0x1p126f);
}

struct HalfMatrix {
  int fragments;  // [panels, steps]. These three are in quads, from the start of `Program::quantized`.
  int input_scales, output_scales;  // [depth], [width]
  int depth, width;                 // 0 if the product stays in float32.

  TX_INLINE int steps() const { return ceil_div(depth, int{kStep}); }
  TX_INLINE int panels() const { return ceil_div(width, int{kPanel}); }
  TX_INLINE int64_t quads() const { return int64_t{panels()} * steps() * StoredFragment::kQuads; }

  // From one converted row to the next. Each starts on 32 bytes, as `wmma` needs, and in as many banks as that allows.
  TX_INLINE int pitch() const { return (steps() | 1) * kStep; }
};

// The shared memory that the products work in: each warp's sums, then the rows' scales, then the rows in fp16.
struct Staging {
  static constexpr int kSumFloats = kMaxThreads / kWarp * kPanel * kGroup;

  int first;  // An even quad.
  int rows;   // Whole groups.

  TX_INLINE int64_t quads(int pitch) const { return (kSumFloats + rows) / 4 + int64_t{rows} * pitch / 8; }

  __device__ __forceinline__ float* sums(int warp) const {
    return shared_memory() + 4 * first + warp * kPanel * kGroup;
  }
  __device__ __forceinline__ float* scales() const { return shared_memory() + 4 * first + kSumFloats; }
  __device__ __forceinline__ __half* rows_in_fp16() const { return reinterpret_cast<__half*>(scales() + rows); }
};

// Does what `multiply` does for all of a Product's outputs, on its first `used` rows.
struct HalfProduct {
  const Product& p;
  const float4* quantized;
  HalfMatrix m;
  Staging staging;
  int used;

  // All threads of the block call this.
  __device__ __forceinline__ void run() const {
    convert_rows();
    __syncthreads();
    const int sets = ceil_div(used, 2 * kGroup);
    for (int item = threadIdx.x / kWarp; item < sets * m.panels(); item += blockDim.x / kWarp) {
      multiply_panel(item / sets, item % sets * 2 * kGroup);
    }
  }

 private:
  // Each weight comes from the second-level cache and is used once, so a warp keeps this many fragments on their way.
  static constexpr int kAhead = 4;

  __device__ __forceinline__ float* buffer(int row, int quad) const {
    return shared_memory() + 4 * (row * p.stride + quad);
  }

  __device__ __forceinline__ void convert_rows() const {
    const WarpTeam team(m.depth < 256 ? 8 : kWarp);
    const float4* const scales = quantized + m.input_scales;
    const int quads = ceil_div(m.depth, 4);
    for (int row = team.first_row(); row < used; row += team.count()) {
      const auto scaled = [&](int quad) {
        const float4 x = reinterpret_cast<const float4*>(buffer(row, p.from))[quad], u = __ldg(scales + quad);
        return make_float4(x.x * u.x, x.y * u.y, x.z * u.z, x.w * u.w);
      };
      const float scale = scale_for(team.most(quads, [&](int quad) {
        const float4 x = scaled(quad);
        return fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
      }));
      if (team.leads()) staging.scales()[row] = scale;
      const float inverse = 1 / scale;
      __half2* const to = reinterpret_cast<__half2*>(staging.rows_in_fp16() + row * m.pitch());
      team.each(m.steps() * kStep / 4, [&](int quad) {
        const float4 x = quad < quads ? scaled(quad) : float4{};
        to[2 * quad] = __floats2half2_rn(x.x * inverse * kHeadroom, x.y * inverse * kHeadroom);
        to[2 * quad + 1] = __floats2half2_rn(x.z * inverse * kHeadroom, x.w * inverse * kHeadroom);
      });
    }
  }

  // For up to two groups of rows. What lies in the unused rows of a group reaches only their own sums.
  __device__ __forceinline__ void multiply_panel(int panel, int first_row) const {
    const int steps = m.steps(), pitch = m.pitch(), groups = used - first_row > kGroup ? 2 : 1;
    const float4* const weights = quantized + m.fragments + panel * steps * StoredFragment::kQuads;
    const __half* const rows = staging.rows_in_fp16() + first_row * pitch;
    SumFragment sums[2];
    wmma::fill_fragment(sums[0], 0.0f), wmma::fill_fragment(sums[1], 0.0f);
    StoredFragment coming[kAhead];
#pragma unroll
    for (int a = 0; a < kAhead; ++a) {
      coming[a] = StoredFragment::read(weights + lesser(a, steps - 1) * StoredFragment::kQuads);
    }
#pragma unroll 1
    for (int first = 0; first < steps; first += kAhead) {
#pragma unroll
      for (int a = 0; a < kAhead; ++a) {
        const int step = first + a;
        if (step >= steps) continue;
        WeightFragment now;
        __builtin_memcpy(static_cast<void*>(now.x), &coming[a], sizeof now.x);
        if (step + kAhead < steps) coming[a] = StoredFragment::read(weights + (step + kAhead) * StoredFragment::kQuads);
#pragma unroll
        for (int g = 0; g < 2; ++g) {
          if (g >= groups) continue;
          RowFragment points;
          wmma::load_matrix_sync(points, rows + g * kGroup * pitch + step * kStep, pitch);
          wmma::mma_sync(sums[g], now, points, sums[g]);
        }
      }
    }
    finish(sums[0], panel, first_row);
    if (groups == 2) finish(sums[1], panel, first_row + kGroup);
  }

  // A fragment's layout is unknown, so the sums pass through shared memory, and each lane then takes one output.
  __device__ __forceinline__ void finish(const SumFragment& sums, int panel, int first_row) const {
    float* const stored = staging.sums(threadIdx.x / kWarp);
    wmma::store_matrix_sync(stored, sums, kPanel, wmma::mem_col_major);
    __syncwarp();
    const int lane = threadIdx.x % kWarp, j = panel * kPanel + lane;
    if (j < round_up(m.width, 4)) {
      const float scale = reinterpret_cast<const float*>(quantized + m.output_scales)[j];
      const float bias = p.bias < 0 ? 0.0f : reinterpret_cast<const float*>(p.packed + p.bias)[j];
      for (int row = first_row; row < lesser(first_row + kGroup, used); ++row) {
        float& out = buffer(row, p.to)[j];
        const float sum = stored[(row - first_row) * kPanel + lane] / (kHeadroom * kHeadroom);
        out = fmaf(sum * staging.scales()[row], scale, p.adds ? out : bias);
      }
    }
    __syncwarp();
  }
};

}  // namespace tx::cuda
