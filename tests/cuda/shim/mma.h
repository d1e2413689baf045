// Stands in for CUDA's mma.h and cuda_fp16.h: fp16, and `wmma` for the one shape that the kernels use.
//
// As on a GPU, each lane holds a share of a fragment, in an order that no kernel may rely on. Every operation needs the
// whole warp, with the same arguments, and memory whose rows all start on 32 bytes.
#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
};
struct alignas(4) __half2 {
  __half x, y;
};

__half __float2half_rn(float value);
inline __half2 __floats2half2_rn(float x, float y) { return {__float2half_rn(x), __float2half_rn(y)}; }

namespace shim {

void load_fragment(__half* share, int rows, const __half* from, unsigned pitch, Site site);
void multiply_fragments(float* d, const __half* a, const __half* b, const float* c, Site site);
void store_fragment(const float* share, float* to, unsigned pitch, bool by_columns, Site site);

}  // namespace shim

namespace nvcuda::wmma {

struct row_major;
struct col_major;
struct matrix_a;
struct matrix_b;
struct accumulator;
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int m, int n, int k, class T, class Layout = void>
struct fragment;

// The sizes are those of CUDA's header, where the narrow operand has more elements than it needs.
template <>
struct alignas(4) fragment<matrix_a, 32, 8, 16, __half, row_major> {
  __half x[16];
};
template <>
struct alignas(4) fragment<matrix_b, 32, 8, 16, __half, col_major> {
  __half x[16];
};
template <>
struct fragment<accumulator, 32, 8, 16, float> {
  float x[8];
};

using ShimA = fragment<matrix_a, 32, 8, 16, __half, row_major>;
using ShimB = fragment<matrix_b, 32, 8, 16, __half, col_major>;
using ShimSums = fragment<accumulator, 32, 8, 16, float>;

inline void fill_fragment(ShimSums& sums, float value) {
  for (float& each : sums.x) each = value;
}

inline void load_matrix_sync(ShimA& a, const __half* from, unsigned pitch, SHIM_SITE) {
  shim::load_fragment(a.x, 32, from, pitch, site);
}

inline void load_matrix_sync(ShimB& b, const __half* from, unsigned pitch, SHIM_SITE) {
  shim::load_fragment(b.x, 8, from, pitch, site);
}

inline void mma_sync(ShimSums& d, const ShimA& a, const ShimB& b, const ShimSums& c, SHIM_SITE) {
  shim::multiply_fragments(d.x, a.x, b.x, c.x, site);
}

inline void store_matrix_sync(float* to, const ShimSums& sums, unsigned pitch, layout_t layout, SHIM_SITE) {
  shim::store_fragment(sums.x, to, pitch, layout == mem_col_major, site);
}

}  // namespace nvcuda::wmma
