// Elementary functions for the host-and-device maths.
//
// Code in core/ is templated on a number type V: float, double, or the CPU's vector of floats, for which cpu/simd.h
// specialises Math. It branches on values with `condition ? a : b`, which is lane-wise on vectors.
#pragma once

#include <math.h>
#include <stdint.h>

// Always inlined: an out-of-line copy built for one instruction set could be picked by the linker for all of them.
#ifdef __CUDACC__
#define TX_INLINE __host__ __device__ __forceinline__
#else
#define TX_INLINE inline __attribute__((always_inline))
#endif

namespace tx {

template <class V>
struct Math;

template <>
struct Math<float> {
  static TX_INLINE float splat(float x) { return x; }
  static TX_INLINE float sqrt(float x) { return ::sqrtf(x); }
  static TX_INLINE float exp(float x) { return ::expf(x); }
  static TX_INLINE float expm1(float x) { return ::expm1f(x); }
  static TX_INLINE float log(float x) { return ::logf(x); }
  static TX_INLINE float log1p(float x) { return ::log1pf(x); }
  static TX_INLINE float erfc(float x) { return ::erfcf(x); }
  static TX_INLINE float tanh(float x) { return ::tanhf(x); }

  // CUDA's own sinf keeps a table in local memory for large angles, so whole turns are taken off here.
  static TX_INLINE void sincos(float x, float& sine, float& cosine) {
    const float turns = ::rintf(x * 0.159154943f);
    const float angle = ::fmaf(turns, 1.74845553e-7f, ::fmaf(turns, -6.28318548f, x));
#ifdef __CUDA_ARCH__
    ::sincospif(angle * 0.318309886f, &sine, &cosine);
#else
    sine = ::sinf(angle), cosine = ::cosf(angle);
#endif
  }
};

template <>
struct Math<double> {
  static TX_INLINE double sqrt(double x) { return ::sqrt(x); }
};

// `lesser` and `greater` return their first argument when it is NaN.
template <class V>
TX_INLINE V lesser(V a, V b) {
  return b < a ? b : a;
}

template <class V>
TX_INLINE V greater(V a, V b) {
  return b > a ? b : a;
}

template <class V>
TX_INLINE V clamp(V x, V low, V high) {
  return lesser(greater(x, low), high);
}

template <class V>
TX_INLINE V magnitude(V x) {
  return x < V{} ? -x : x;
}

template <class T>
TX_INLINE bool is_finite(T x) {
  return x * T(0) == T(0);  // Not x - x, which a compiler may fuse with the product that made x.
}

template <class I>
TX_INLINE constexpr I ceil_div(I count, I size) {
  return (count + size - 1) / size;
}

template <class I>
TX_INLINE constexpr I round_up(I count, I multiple) {
  return ceil_div(count, multiple) * multiple;
}

}  // namespace tx
