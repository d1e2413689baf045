// The loss of one cell. Its twin, which also has the curvature, is in thesis_ext/projection/losses.py.
#pragma once

#include "core/math.h"

namespace tx {

// The values are those of `LossKind` in thesis_ext/_ops/decode.py.
enum class LossKind : int32_t { kL2, kL1, kHuber };

struct Loss {
  LossKind kind;
  float delta;  // Where Huber's parabola becomes a line.
};

template <class V>
struct CellLoss {
  V value, slope;
};

template <class V>
TX_INLINE CellLoss<V> cell_loss(const Loss& loss, V residual) {
  using M = Math<V>;
  if (loss.kind == LossKind::kL2) return {residual * residual, 2.0f * residual};
  if (loss.kind == LossKind::kL1) {
    return {magnitude(residual), residual > V{} ? M::splat(1.0f) : residual < V{} ? M::splat(-1.0f) : V{}};
  }
  const V inner = clamp(residual, M::splat(-loss.delta), M::splat(loss.delta));
  return {inner * (2.0f * residual - inner), 2.0f * inner};
}

// Sums over the cells of a row, or over the share of them that one lane or thread takes.
template <class V>
struct RowLoss {
  V value{}, sensitivity{}, squares{};  // See `Evaluation` for the first two. The last is the squared distance.

  // Adds a cell, unless its target is NaN, and returns the gradient for its prediction.
  TX_INLINE V add(const Loss& loss, V prediction, V target, V weight) {
    const V residual = target == target ? prediction - target : V{};
    const CellLoss<V> cell = cell_loss(loss, residual);
    const V slope = weight * cell.slope;
    value += weight * cell.value;
    sensitivity += target == target ? magnitude(slope * prediction) : V{};
    squares += residual * residual;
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
