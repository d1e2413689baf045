// The loss of one cell, and its derivative. thesis_ext/projection/losses.py has the same in PyTorch.
#pragma once

#include "core/math.h"

namespace tx {

// `LossKind` in thesis_ext/_ops/decode.py has the same members. docs/contributing.md says how to add one.
enum class LossKind : int32_t { kL2, kL1, kHuber, kBce, kPoisson, kCount };

struct Loss {
  LossKind kind;
  float parameter;  // Huber's delta.
};

template <class V>
struct CellLoss {
  V value, slope;  // `slope` is the derivative.
};

// Half the Poisson deviance; see `_Deviance` in losses.py.
template <class V>
TX_INLINE CellLoss<V> deviance(V mean, V count, float shift) {
  using M = Math<V>;
  const V rate = greater(mean, V{}) + shift, ratio = (count + shift) / rate;
  const V value = (count + shift) * M::log(ratio) - rate * (ratio - 1.0f) + greater(-mean, V{});
  return {count + shift > V{} ? value : M::splat(NAN), mean < V{} ? M::splat(-1.0f) : 1.0f - ratio};
}

template <LossKind kKind, class V>
TX_INLINE CellLoss<V> cell_loss(V prediction, V target, [[maybe_unused]] float parameter) {
  using M = Math<V>;
  [[maybe_unused]] const V residual = prediction - target;
  // These keep the logarithms finite at 0, and at 1, to which a sigmoid rounds.
  [[maybe_unused]] constexpr float kAboveZero = 1e-12f, kBelowOne = 0x1p-23f;
  if constexpr (kKind == LossKind::kL2) {
    return {residual * residual, 2.0f * residual};
  } else if constexpr (kKind == LossKind::kL1) {
    return {magnitude(residual), residual > V{} ? M::splat(1.0f) : residual < V{} ? M::splat(-1.0f) : V{}};
  } else if constexpr (kKind == LossKind::kBce) {
    const CellLoss<V> ones = deviance(prediction, target, kAboveZero);
    const CellLoss<V> zeros = deviance(1.0f - prediction, 1.0f - target, kBelowOne);
    return {ones.value + zeros.value, ones.slope - zeros.slope};
  } else if constexpr (kKind == LossKind::kPoisson) {
    return deviance(prediction, target, kAboveZero);
  } else {
    static_assert(kKind == LossKind::kHuber, "each loss needs a branch in `cell_loss`");
    const V clamped = clamp(residual, M::splat(-parameter), M::splat(parameter));
    return {clamped * (2.0f * residual - clamped), 2.0f * clamped};
  }
}

// `cell_loss` for a kind that is known only at run time.
template <int kIndex = 0, class V>
TX_INLINE CellLoss<V> apply_loss(const Loss& loss, V prediction, V target) {
  constexpr auto kKind = static_cast<LossKind>(kIndex);
  if constexpr (kIndex + 1 < static_cast<int>(LossKind::kCount)) {
    if (loss.kind != kKind) return apply_loss<kIndex + 1>(loss, prediction, target);
  }
  return cell_loss<kKind>(prediction, target, loss.parameter);
}

// Sums over the cells of a row, or over the share of them that one lane or thread takes.
template <class V>
struct RowLoss {
  V value{}, sensitivity{}, squares{};  // See `Evaluation` for the first two. The last is the squared distance.

  // Adds a cell, unless its target is NaN, and returns the gradient for its prediction.
  TX_INLINE V add(const Loss& loss, V prediction, V target, V weight) {
    prediction = target == target ? prediction : V{};  // A perfect fit, which costs nothing under any loss.
    target = target == target ? target : V{};
    const CellLoss<V> cell = apply_loss(loss, prediction, target);
    const V slope = weight * cell.slope;
    value += weight * cell.value;
    sensitivity += magnitude(slope * prediction);
    squares += (prediction - target) * (prediction - target);
    return slope;
  }
};

// What the rows' predictions are compared with.
struct Observations {
  Loss loss;
  const float* targets;   // [rows, cells], NaN where not observed.
  const float* weights;   // [rows, cells], finite; or null for ones.
  int64_t weight_stride;  // 0 if all rows share one row of weights.
  // [rows, cells, outputs]: each row's own matrix, which only the CPU applies; or null, and the cells are the outputs.
  const float* operators;
  int64_t operator_stride;
  int cells;

  TX_INLINE const float* weights_of(int64_t row) const { return weights ? weights + row * weight_stride : nullptr; }
};

}  // namespace tx
