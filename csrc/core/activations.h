// Activation functions with their derivatives, as PyTorch defines them. NaN in gives NaN out.
#pragma once

#include "core/math.h"

namespace tx {

// `Activation` in thesis_ext/_ops/program.py has the same members. docs/contributing.md says how to add one.
enum class Activation : int32_t {
  kIdentity,
  kLeakyRelu,
  kSigmoid,
  kTanh,
  kSilu,
  kGelu,
  kGeluTanh,
  kElu,
  kSoftplus,
  kSine,
  kExp,
  kCount
};

template <class V>
struct Activated {
  V value, slope;  // `slope` is the derivative.
};

template <class V>
TX_INLINE V sigmoid(V x) {
  return 1.0f / (1.0f + Math<V>::exp(-x));
}

template <class V>
TX_INLINE V softplus(V x) {
  return greater(x, V{}) + Math<V>::log1p(Math<V>::exp(-magnitude(x)));
}

// `parameter` is LeakyReLU's negative slope (0 gives ReLU), ELU's alpha or softplus's beta.
template <Activation kKind, class V>
TX_INLINE Activated<V> activate(V x, [[maybe_unused]] float parameter) {
  using M = Math<V>;
  [[maybe_unused]] const V zero{}, one = M::splat(1.0f);
  if constexpr (kKind == Activation::kIdentity) {
    return {x, one};
  } else if constexpr (kKind == Activation::kLeakyRelu) {
    const V slope = x > zero ? one : M::splat(parameter);
    return {x * slope, slope};
  } else if constexpr (kKind == Activation::kSigmoid) {
    const V s = sigmoid(x);
    return {s, s * (1.0f - s)};
  } else if constexpr (kKind == Activation::kTanh) {
    const V t = M::tanh(x);
    return {t, 1.0f - t * t};
  } else if constexpr (kKind == Activation::kSilu) {
    const V s = sigmoid(x);
    return {x * s, s + x * s * (1.0f - s)};
  } else if constexpr (kKind == Activation::kGelu) {
    const V cdf = 0.5f * M::erfc(-0.70710678f * x), density = 0.39894228f * M::exp(-0.5f * x * x);
    return {x * cdf, cdf + x * density};
  } else if constexpr (kKind == Activation::kGeluTanh) {
    // x * sigmoid(u), with u = 2 sqrt(2 / pi) (x + 0.044715 x^3).
    constexpr float kLinear = 1.59576912f, kCubic = 0.07135482f;
    const V s = sigmoid(x * (kLinear + kCubic * x * x)), ds = s * (1.0f - s), du = kLinear + 3.0f * kCubic * x * x;
    return {x * s, s + x * ds * du};
  } else if constexpr (kKind == Activation::kElu) {
    const V below = parameter * M::expm1(lesser(x, zero));
    return {x > zero ? x : below, x > zero ? one : below + parameter};
  } else if constexpr (kKind == Activation::kSoftplus) {
    return {softplus(parameter * x) / parameter, sigmoid(parameter * x)};
  } else if constexpr (kKind == Activation::kExp) {
    const V root = M::exp(0.5f * x);  // The CPU's exp saturates, and this square overflows where torch's does.
    return {root * root, root * root};
  } else {
    static_assert(kKind == Activation::kSine, "each activation needs a branch in `activate`");
    Activated<V> wave;
    M::sincos(x, wave.value, wave.slope);
    return wave;
  }
}

template <Activation kKind>
struct ActivationTag {
  static constexpr Activation value = kKind;
};

// Calls `body(ActivationTag<kind>{})`, so that a loop inside `body` holds no branch on the kind.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <int kIndex = 0, class Body>
TX_INLINE void with_activation(Activation kind, Body&& body) {
  constexpr auto kKind = static_cast<Activation>(kIndex);
  if constexpr (kKind != Activation::kCount) {
    if (kind == kKind) return body(ActivationTag<kKind>{});
    with_activation<kIndex + 1>(kind, body);
  }
}

}  // namespace tx
