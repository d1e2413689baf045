// The categorical likelihood of one step, from its logits.
#pragma once

#include "core/gaussian.h"

namespace tx {

constexpr int64_t kMissingLabel = -100;  // As in PyTorch's cross_entropy.

// The caller reduces over the classes, with vectors or with a warp.
struct Softmax {
  float largest;  // Of the logits.
  float total;    // Of their `unnormalized` probabilities.

  template <class V>
  TX_INLINE V unnormalized(V logit) const {
    return Math<V>::exp(logit - largest);
  }

  template <class V>
  TX_INLINE V probability(V logit) const {
    return unnormalized(logit) / total;
  }
};

class Label {
 public:
  TX_INLINE Label(int64_t value, int classes)
      : index_(value >= 0 && value < classes ? int(value) : -1),
        observed_(index_ >= 0 ? 1.0f : (value == kMissingLabel ? 0.0f : NAN)) {}

  // Zero if the label is missing, by a product, so that NaN logits still show in the loss. NaN if it is no class.
  TX_INLINE float nll(const Softmax& softmax, const float* logits) const {
    return observed_ * (Math<float>::log(softmax.total) + (index_ < 0 ? 0.0f : softmax.largest - logits[index_]));
  }

  // The gradient of `weight * nll` with respect to the logits of the classes `index`.
  template <class V, class Index>
  TX_INLINE V grad(V probability, Index index, float weight) const {
    return (weight * observed_) * (index == index_ ? probability - 1.0f : probability);
  }

 private:
  int index_;
  float observed_;
};

// The moments of a class's indicator.
template <class V>
TX_INLINE Mixture<V> indicator(V probability) {
  return {probability, probability * (1.0f - probability), 1.0f};
}

}  // namespace tx
