// The operations that work on one row at a time, for every device.
//
// A team shares the channels of a row: one thread's vector lanes on the CPU, part of a warp on a GPU.
//
//   team.each(count, body)     calls body(at) for the first `count` channels
//   team.mean(count, term)     gives every member the mean of term(at), as a Team::Value
//   team.most(count, term)     the same for the greatest
//   at(row), at.set(row, v), at.add(row, v)    read, write and add to those channels of a row
//   at.shared(weights)                         reads those of an array that serves all sites
//
// `backward` adds to the operands' gradients. It may read the operands themselves only if kReadsOperands.
#pragma once

#include "core/program.h"

namespace tx {

struct Operands {
  const float *input, *factor;
  const float *weight, *bias;  // [width], if kHasWeights.
};

struct Gradients {
  const float* result;
  float *input, *factor;  // Of two operands, one may need none, and is then null.
};

// weight * input + bias
struct Scale {
  static constexpr bool kHasWeights = true, kReadsOperands = false;

  template <class Team>
  static TX_INLINE void forward(const Team& team, const Op& op, Operands o, float* result) {
    team.each(op.width, [&](auto at) { at.set(result, at.shared(o.weight) * at(o.input) + at.shared(o.bias)); });
  }

  template <class Team>
  static TX_INLINE void backward(const Team& team, const Op& op, Operands o, Gradients g) {
    team.each(op.width, [&](auto at) { at.add(g.input, at.shared(o.weight) * at(g.result)); });
  }
};

// Zeros, with `count` of the input's channels from `source` on placed at `target`. With an addend, it concatenates.
struct Slice {
  static constexpr bool kHasWeights = false, kReadsOperands = false;

  template <class Team>
  static TX_INLINE void forward(const Team& team, const Op& op, Operands o, float* result) {
    const int end = op.target + op.count;
    team.each(op.target, [&](auto at) { at.set(result, typename Team::Value{}); });
    team.each(op.count, [&](auto at) { at.set(result + op.target, at(o.input + op.source)); });
    team.each(op.width - end, [&](auto at) { at.set(result + end, typename Team::Value{}); });
  }

  template <class Team>
  static TX_INLINE void backward(const Team& team, const Op& op, Operands, Gradients g) {
    team.each(op.count, [&](auto at) { at.add(g.input + op.source, at(g.result + op.target)); });
  }
};

// input * factor
struct Product {
  static constexpr bool kHasWeights = false, kReadsOperands = true;

  template <class Team>
  static TX_INLINE void forward(const Team& team, const Op& op, Operands o, float* result) {
    team.each(op.width, [&](auto at) { at.set(result, at(o.input) * at(o.factor)); });
  }

  template <class Team>
  static TX_INLINE void backward(const Team& team, const Op& op, Operands o, Gradients g) {
    if (g.input) team.each(op.width, [&](auto at) { at.add(g.input, at(g.result) * at(o.factor)); });
    if (g.factor) team.each(op.width, [&](auto at) { at.add(g.factor, at(g.result) * at(o.input)); });
  }
};

// LayerNorm; or with a `count`, GroupNorm, for which the CPU's team takes each group of `count` channels at all sites.
struct Norm {
  static constexpr bool kHasWeights = true, kReadsOperands = true;

  template <class Team>
  static TX_INLINE void forward(const Team& team, const Op& op, Operands o, float* result) {
    const auto s = moments(team, op, o.input);
    team.each(op.width, [&](auto at) { at.set(result, at.shared(o.weight) * s(at(o.input)) + at.shared(o.bias)); });
  }

  template <class Team>
  static TX_INLINE void backward(const Team& team, const Op& op, Operands o, Gradients g) {
    const auto s = moments(team, op, o.input);
    const auto weighted = [&](auto at) { return at.shared(o.weight) * at(g.result); };
    const auto mean_gradient = team.mean(op.width, weighted);
    const auto mean_product = team.mean(op.width, [&](auto at) { return weighted(at) * s(at(o.input)); });
    team.each(op.width, [&](auto at) {
      at.add(g.input, s.inverse_std * (weighted(at) - mean_gradient - mean_product * s(at(o.input))));
    });
  }

 private:
  template <class V>
  struct Standardiser {
    V mean, inverse_std;

    TX_INLINE V operator()(V x) const { return (x - mean) * inverse_std; }
  };

  template <class Team, class V = typename Team::Value>
  static TX_INLINE Standardiser<V> moments(const Team& team, const Op& op, const float* x) {
    const V mean = team.mean(op.width, [&](auto at) { return at(x); });
    const V variance = team.mean(op.width, [&](auto at) { return (at(x) - mean) * (at(x) - mean); });
    return {mean, 1.0f / Math<V>::sqrt(variance + op.epsilon)};
  }
};

struct Softmax {
  static constexpr bool kHasWeights = false, kReadsOperands = true;

  template <class Team>
  static TX_INLINE void forward(const Team& team, const Op& op, Operands o, float* result) {
    const auto s = probabilities(team, op, o.input);
    team.each(op.width, [&](auto at) { at.set(result, s(at(o.input))); });
  }

  template <class Team>
  static TX_INLINE void backward(const Team& team, const Op& op, Operands o, Gradients g) {
    const auto s = probabilities(team, op, o.input);
    const auto expectation =
        float(op.width) * team.mean(op.width, [&](auto at) { return at(g.result) * s(at(o.input)); });
    team.each(op.width, [&](auto at) { at.add(g.input, s(at(o.input)) * (at(g.result) - expectation)); });
  }

 private:
  template <class V>
  struct Probability {
    V largest, inverse_sum;

    TX_INLINE V operator()(V x) const { return Math<V>::exp(x - largest) * inverse_sum; }
  };

  template <class Team, class V = typename Team::Value>
  static TX_INLINE Probability<V> probabilities(const Team& team, const Op& op, const float* x) {
    const V largest = team.most(op.width, [&](auto at) { return at(x); });
    return {largest,
            1.0f / (float(op.width) * team.mean(op.width, [&](auto at) { return Math<V>::exp(at(x) - largest); }))};
  }
};

// Calls `body(Definition{})` if the kind is one of those above. Each device has its own code for the others.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
TX_INLINE void with_operation(OpKind kind, Body&& body) {
  switch (kind) {
    case OpKind::kScale:
      return body(Scale{});
    case OpKind::kSlice:
      return body(Slice{});
    case OpKind::kProduct:
      return body(Product{});
    case OpKind::kNorm:
      return body(Norm{});
    case OpKind::kSoftmax:
      return body(Softmax{});
    // There is no default, so that the compiler reports a kind that is missing.
    case OpKind::kLatent:
    case OpKind::kContext:
    case OpKind::kConstant:
    case OpKind::kDense:
    case OpKind::kSparse:
      return;
  }
}

// Whether an operation has one weight and one bias for each channel.
TX_INLINE bool has_channel_weights(OpKind kind) {
  bool found = false;
  with_operation(kind, [&](auto definition) { found = definition.kHasWeights; });
  return found;
}

}  // namespace tx
