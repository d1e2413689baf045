// The Gaussian terms of the bottleneck's loss, and their gradients with respect to a head's raw outputs.
#pragma once

#include "core/activations.h"

namespace tx {

template <class V>
struct Gaussian {
  V mean, std, slope;  // `slope` is the derivative of `std` with respect to the head's raw output.
};

template <class V>
struct GaussianGrad {
  V mean, raw_std;
};

template <class V>
TX_INLINE Gaussian<V> gaussian(V mean, V raw_std) {
  constexpr float kMinStd = 1e-4f;
  // The sigmoid shares softplus's exponential.
  const V small = Math<V>::exp(-magnitude(raw_std));
  const V slope = (raw_std < V{} ? small : Math<V>::splat(1.0f)) / (1.0f + small);
  return {mean, softplus(raw_std) + kMinStd, slope};
}

template <class V>
TX_INLINE V sample(const Gaussian<V>& z, V noise) {
  return z.mean + z.std * noise;
}

// The divergence from N(0, 1).
template <class V>
TX_INLINE V kl_term(const Gaussian<V>& z) {
  return 0.5f * (z.mean * z.mean + z.std * z.std - 1.0f) - Math<V>::log(z.std);
}

// The gradient of `kl_weight * kl_term(z) + sample_grad * sample(z, noise)`.
template <class V>
TX_INLINE GaussianGrad<V> code_grad(const Gaussian<V>& z, V noise, V sample_grad, V kl_weight) {
  return {sample_grad + kl_weight * z.mean, (sample_grad * noise + kl_weight * (z.std - 1.0f / z.std)) * z.slope};
}

template <class V>
struct Likelihood {
  V nll;
  GaussianGrad<V> grad;  // Of `weight * nll`. The target's gradient is minus the mean's.
};

// A NaN target gives zeros. They come from a product, so that a NaN prediction still shows in the loss.
template <class V>
TX_INLINE Likelihood<V> likelihood(const Gaussian<V>& prediction, V target, float weight) {
  constexpr float kHalfLog2Pi = 0.918938533f;
  const V observed = target == target ? Math<V>::splat(1.0f) : V{}, precision = 1.0f / prediction.std;
  const V error = ((target == target ? target : prediction.mean) - prediction.mean) * precision;
  const V scale = weight * observed * precision;
  return {observed * (0.5f * error * error + Math<V>::log(prediction.std) + kHalfLog2Pi),
          {-scale * error, scale * (1.0f - error * error) * prediction.slope}};
}

// The moments of an equal mixture of Gaussians. Adding parts by their deviation from the running mean, as Chan, Golub
// and LeVeque do, keeps a small spread around a large mean from being rounded away.
template <class V>
struct Mixture {
  V mean, spread;  // `spread` is the variance times `count`.
  float count;

  static TX_INLINE Mixture of(const Gaussian<V>& part) { return {part.mean, part.std * part.std, 1.0f}; }

  TX_INLINE void add(const Mixture& part) {
    const float share = part.count / (count + part.count);
    const V deviation = part.mean - mean;
    mean += share * deviation;
    spread += part.spread + (count * share) * deviation * deviation;
    count += part.count;
  }

  TX_INLINE V std() const { return Math<V>::sqrt(spread / count); }
};

}  // namespace tx
