// Comparing one row's outputs with what was observed, on one thread.
#pragma once

#include "core/loss.h"
#include "cpu/arena.h"
#include "cpu/simd.h"

namespace tx::cpu {
inline namespace TX_ISA {

class Comparison {
 public:
  TX_INLINE Comparison(const Observations& observed, int outputs, Arena& arena)
      : observed_(observed), outputs_(outputs), gradient_(observed.operators ? arena.take(padded(outputs)) : nullptr) {}

  // Replaces a row's padded outputs by the loss's gradient for them, and returns the sums over its cells.
  TX_INLINE RowLoss<float> operator()(int64_t row, float* outputs) const {
    const int cells = observed_.operators ? observed_.cells : outputs_;
    const float *targets = observed_.targets + row * cells, *weights = observed_.weights_of(row);
    const Loss loss = observed_.loss;
    RowLoss<Vec> lanes;
    const auto add = [&](int j, int used, Vec predictions) __attribute__((always_inline)) {
      const Vec target = first_lanes(used) ? load_first(targets + j, used) : splat(__builtin_nanf(""));
      return lanes.add(loss, predictions, target, weights ? load_first(weights + j, used) : splat(1.0f));
    };
    if (observed_.operators) {
      through_operator(observed_.operators + row * observed_.operator_stride, outputs, add);
    } else {
      in_vectors(cells, [&](int j, int used)
                            __attribute__((always_inline)) { store(outputs + j, add(j, used, load(outputs + j))); });
    }
    return {sum(lanes.value), sum(lanes.sensitivity), sum(lanes.squares)};
  }

 private:
  // A vector's worth of the matrix's rows goes forward and then backward, so that it is read from memory only once.
  template <class Add>
  TX_INLINE void through_operator(const float* matrix, float* outputs, Add add) const {
    const int64_t width = outputs_;
    fill(gradient_, 0.0f, padded(outputs_));
    for (int first = 0; first < observed_.cells; first += kLanes) {
      const int used = lesser(observed_.cells - first, kLanes);
      const float* rows = matrix + first * width;
      Vec predictions{};
      for (int i = 0; i < used; ++i) {
        Vec even{}, odd{};
        in_vectors(outputs_, [&](int j, int count) __attribute__((always_inline)) {
          const Vec next = multiply_add(load_first(rows + i * width + j, count), load_first(outputs + j, count), even);
          even = odd, odd = next;
        });
        predictions[i] = sum(even + odd);
      }
      const Vec slopes = add(first, used, predictions);
      for (int i = 0; i < used; ++i) {
        const Vec slope = splat(slopes[i]);
        in_vectors(outputs_, [&](int j, int count) __attribute__((always_inline)) {
          store(gradient_ + j, multiply_add(slope, load_first(rows + i * width + j, count), load(gradient_ + j)));
        });
      }
    }
    copy(outputs, gradient_, padded(outputs_));
  }

  const Observations& observed_;
  int outputs_;
  float* gradient_;
};

}  // namespace TX_ISA
}  // namespace tx::cpu
