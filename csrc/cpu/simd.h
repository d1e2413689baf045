// The widest vector of floats of the instruction set being compiled, and its elementary functions.
#pragma once

#include <stdint.h>

#include "core/math.h"
#include "cpu/isa.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tx::cpu {
inline namespace TX_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitVec = uint32_t __attribute__((vector_size(4 * kLanes)));

TX_INLINE int padded(int count) { return round_up(count, kLanes); }

// x - 0 is x for every x, so this compiles to a bare broadcast.
TX_INLINE Vec splat(float x) { return x - Vec{}; }

TX_INLINE Vec load(const float* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

TX_INLINE void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }

TX_INLINE IntVec lane_numbers() {
  IntVec index{};
  for (int i = 0; i < kLanes; ++i) index[i] = i;
  return index;
}

// All ones in the first `count` lanes.
TX_INLINE IntVec first_lanes(int count) { return lane_numbers() < count; }

TX_INLINE Vec keep_first(Vec v, int count) { return first_lanes(count) ? v : Vec{}; }

// These two touch only the first `count` floats in memory, for `count` up to kLanes. The other lanes load as zero.
TX_INLINE Vec load_first(const float* from, int count) {
  if (__builtin_constant_p(count) && count == kLanes) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX2__)
  return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
  return Vec{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0};
#endif
}

TX_INLINE void store_first(float* to, Vec v, int count) {
  if (__builtin_constant_p(count) && count == kLanes) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, (__m256i)first_lanes(count), v);
#else
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = v[i];
  }
#endif
}

// a * b + c. Left to itself, a compiler may fuse this in one loop and not in another, which changes the rounding.
TX_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Calls `body(first, used)` for each vector of `count` floats. All but the last are known to be whole.
template <class Body>
TX_INLINE void in_vectors(int count, Body body) {
  int j = 0;
  for (; j + kLanes <= count; j += kLanes) body(j, kLanes);
  if (j < count) body(j, count - j);
}

TX_INLINE void copy(float* to, const float* from, int64_t count) { __builtin_memcpy(to, from, count * sizeof(float)); }

TX_INLINE void fill(float* to, float value, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] = value;
}

// Folds one vector from each of `rows` rows with `add(vector, total)`, in four chains so that none waits for another.
template <class Add>
TX_INLINE Vec sum_down(const float* from, int64_t stride, int rows, Add add) {
  Vec totals[4] = {};
  for (; rows >= 4; rows -= 4, from += 4 * stride) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) totals[i] = add(load(from + i * stride), totals[i]);
  }
  for (; rows > 0; --rows, from += stride) totals[0] = add(load(from), totals[0]);
  return (totals[0] + totals[1]) + (totals[2] + totals[3]);
}

// Combines the lanes pairwise, in a fixed order.
template <class Combine>
TX_INLINE float reduce(Vec v, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &v, sizeof v);
  for (int half = kLanes / 8; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) quads[i] = combine(quads[i], quads[i + half]);
  }
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}

TX_INLINE float sum(Vec v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

TX_INLINE float greatest(Vec v) {
  return reduce(v, [](auto a, auto b) { return greater(a, b); });
}

TX_INLINE float least(Vec v) {
  return reduce(v, [](auto a, auto b) { return lesser(a, b); });
}

}  // namespace TX_ISA
}  // namespace tx::cpu

namespace tx {

#ifdef __AVX2__
// The compiler would compare and then blend, which takes several times as long. The results are the same.
#ifdef __AVX512F__
template <>
TX_INLINE cpu::Vec lesser(cpu::Vec a, cpu::Vec b) {
  return _mm512_maskz_min_ps(0xffff, b, a);
}
template <>
TX_INLINE cpu::Vec greater(cpu::Vec a, cpu::Vec b) {
  return _mm512_maskz_max_ps(0xffff, b, a);
}
#else
template <>
TX_INLINE cpu::Vec lesser(cpu::Vec a, cpu::Vec b) {
  return _mm256_min_ps(b, a);
}
template <>
TX_INLINE cpu::Vec greater(cpu::Vec a, cpu::Vec b) {
  return _mm256_max_ps(b, a);
}
#endif
#endif

// Accurate to a few units in the last place, except that erfc has an absolute error of 5e-7. All keep NaN.
template <>
struct Math<cpu::Vec> {
  using Vec = cpu::Vec;
  using BitVec = cpu::BitVec;

  static TX_INLINE Vec splat(float x) { return cpu::splat(x); }

  static TX_INLINE Vec sqrt(Vec x) {
    for (int i = 0; i < cpu::kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
    return x;
  }

  // The argument is held within [-87, 88], so the result is always a positive, finite, normal number.
  static TX_INLINE Vec exp(Vec x) {
    const Split e = split_exp(x);
    return e.power * e.excess + e.power;
  }

  // Far from zero it saturates, at 2^±125 or beyond. The polynomial is in Estrin's form, for a short chain of
  // operations.
  static TX_INLINE Vec exp2(Vec x) {
#ifdef __AVX512F__
    const Vec f = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#else
    x = clamp(x, splat(-125.0f), splat(125.0f));
    const Vec shifted = x + kRound, f = x - (shifted - kRound);
#endif
    const Vec q = f * f;
    const Vec series = (1.0f + f * 0.693146978f) +
                       q * ((0.240222421f + f * 0.0555073375f) + q * (0.00967151297f + f * 0.00132647274f));
#ifdef __AVX512F__
    return _mm512_maskz_scalef_ps(0xffff, series, x - f);
#else
    return series * (Vec)((BitVec)shifted << 23);
#endif
  }

  static TX_INLINE Vec expm1(Vec x) {
    const Split e = split_exp(x);
    return e.power * e.excess + (e.power - 1.0f);
  }

  // For positive, normal x. With x = 2^n m and m near 1, log m = 2 atanh(s) for s = (m - 1) / (m + 1).
  static TX_INLINE Vec log(Vec x) {
    const cpu::IntVec n = (cpu::IntVec)((BitVec)x - 0x3f3504f3u) >> 23;  // The constant is sqrt(1/2).
    const Vec m = (Vec)((BitVec)x - ((BitVec)n << 23)), s = (m - 1.0f) / (m + 1.0f), q = s * s;
    const Vec series = s * (2.0f + q * (2.0f / 3 + q * (2.0f / 5 + q * (2.0f / 7 + q * (2.0f / 9)))));
    return x < splat(__builtin_inff()) ? __builtin_convertvector(n, Vec) * 0.69314718f + series : x;
  }

  // The second term restores what rounding 1 + x lost.
  static TX_INLINE Vec log1p(Vec x) {
    const Vec u = 1.0f + x;
    return log(u) + (x - (u - 1.0f)) / u;
  }

  // Abramowitz and Stegun, formula 7.1.26.
  static TX_INLINE Vec erfc(Vec x) {
    const Vec t = 1.0f / (1.0f + 0.3275911f * magnitude(x));
    const Vec series = 0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const Vec tail = t * series * exp(-x * x);
    return x < Vec{} ? 2.0f - tail : tail;
  }

  static TX_INLINE Vec tanh(Vec x) {
    const Vec e = expm1(2.0f * lesser(x, splat(10.0f)));
    return e / (e + 2.0f);
  }

  // With x = n pi + r, both are those of r, negated if n is odd. The error is under 2e-7, or what rounding x makes.
  static TX_INLINE void sincos(Vec x, Vec& sine, Vec& cosine) {
    constexpr float kWhole = 12582912.0f;
    const Vec shifted = x * 0.318309886f + kWhole, n = shifted - kWhole;
    // Pi in three parts. Past 10^7, where n is not whole, r is held to where the polynomials are bounded.
    const Vec rest = ((x - n * 3.140625f) - n * 9.67502594e-4f) - n * 1.50995799e-7f;
    const Vec r = clamp(rest, splat(-1.6f), splat(1.6f)), q = r * r;
    const Vec odd = r + r * q * (-0.166666597f + q * (8.33307858e-3f + q * (-1.98106907e-4f + q * 2.60831598e-6f)));
    const Vec even =
        1.0f + q * (-0.5f + q * (4.16666418e-2f + q * (-1.38883968e-3f + q * (2.47609014e-5f - q * 2.60514950e-7f))));
    const BitVec sign = (BitVec)shifted << 31;
    sine = (Vec)((BitVec)odd ^ sign), cosine = (Vec)((BitVec)even ^ sign);
  }

 private:
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer, with the exponent's bias, in the low bits.
  static constexpr float kRound = 12582912.0f + 127.0f;

  struct Split {
    Vec power, excess;  // exp(x) = power * (1 + excess), and power is a power of two.
  };

  static TX_INLINE Split split_exp(Vec x) {
    x = clamp(x, splat(-87.0f), splat(88.0f));
    const Vec shifted = x * 1.44269504f + kRound, n = shifted - kRound;
    const Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // log 2 in two parts, the first exact when multiplied.
    const Vec series = 0.49999998f + r * (0.16666543f + r * (0.04166720f + r * (0.00836653f + r * 0.00138826f)));
    return {(Vec)((BitVec)shifted << 23), r + r * r * series};
  }
};

}  // namespace tx
