// Part of a warp, working on one row: a team in the sense of core/solver.h, and one in that of core/operations.h.
#pragma once

#include "core/math.h"
#include "cuda/runtime.cuh"

namespace tx::cuda {

// The order of a sum follows the team's width, so a width must depend on the problem's sizes alone, never on the batch.
inline int team_width(int count) {
  int width = 1;
  while (width < count && width < kWarp) width *= 2;
  return width;
}

// Shuffles cost more than they save on the shortest latents.
inline int solver_team_width(int dim) { return dim <= 4 ? 1 : team_width(dim); }

class WarpTeam {
 public:
  // `width` is a power of two, and the block holds whole warps.
  __device__ __forceinline__ explicit WarpTeam(int width)
      : width_(width),
        member_(threadIdx.x & (width - 1)),
        mask_(kWholeWarp >> (kWarp - width) << (threadIdx.x % kWarp - member_)) {}

  // The teams of a block take the rows in turn: for (row = first_row(); row < rows; row += count()).
  __device__ __forceinline__ int first_row() const { return threadIdx.x / width_; }
  __device__ __forceinline__ int count() const { return blockDim.x / width_; }
  __device__ __forceinline__ int width() const { return width_; }
  __device__ __forceinline__ int member() const { return member_; }
  __device__ __forceinline__ bool leads() const { return member_ == 0; }

  // Most loops here run once or twice, and unrolling them would only add code.
  template <class Body>
  __device__ __forceinline__ void each(int count, Body body) const {
#pragma unroll 1
    for (int i = member_; i < count; i += width_) body(i);
  }

  template <class Term>
  __device__ __forceinline__ auto sum(int count, Term term) const {
    decltype(term(0)) total = 0;
    each(count, [&](int i) { total += term(i); });
    return total_of(total);
  }

  // Members branch on sums, so all must get the same bits: the additions are symmetric and are never fused.
  template <class T>
  __device__ __forceinline__ T total_of(T part) const {
#pragma unroll 1
    for (int bit = 1; bit < width_; bit *= 2) part = add(part, __shfl_xor_sync(mask_, part, bit));
    return part;
  }

  // Gives every member the greatest term(i), passing over any that is NaN.
  template <class Term>
  __device__ __forceinline__ float most(int count, Term term) const {
    float top = -INFINITY;
    each(count, [&](int i) { top = fmaxf(top, term(i)); });
#pragma unroll 1
    for (int bit = 1; bit < width_; bit *= 2) top = fmaxf(top, __shfl_xor_sync(mask_, top, bit));
    return top;
  }

  template <class T>
  __device__ __forceinline__ T from_leader(T value) const {
    return __shfl_sync(mask_, value, 0, width_);
  }

  template <class T, class Value>
  __device__ __forceinline__ void publish(T* to, const Value& value) const {
    // Whole words: a memcpy straight to `to` would be made of byte stores.
    constexpr int kWords = sizeof(Value) / (sizeof(T));
    static_assert(kWords * sizeof(T) == sizeof(Value));
    T words[kWords];
    __builtin_memcpy(words, &value, sizeof value);
    sync();
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (leads()) to[i] = words[i];
    }
    sync();
  }

  __device__ __forceinline__ void sync() const { __syncwarp(mask_); }

 private:
  static __device__ __forceinline__ int add(int a, int b) { return a + b; }
  static __device__ __forceinline__ float add(float a, float b) { return __fadd_rn(a, b); }
  static __device__ __forceinline__ double add(double a, double b) { return __dadd_rn(a, b); }

  int width_, member_;
  unsigned mask_;
};

struct Channel {
  int j;

  TX_INLINE float operator()(const float* row) const { return row[j]; }
  TX_INLINE float shared(const float* weights) const { return weights[j]; }
  TX_INLINE void set(float* row, float v) const { row[j] = v; }
  TX_INLINE void add(float* row, float v) const { row[j] += v; }
};

struct ChannelTeam {
  using Value = float;

  WarpTeam warp;

  // An operation may come back to a channel at another offset, and so with another member.
  template <class Body>
  __device__ __forceinline__ void each(int count, Body body) const {
    warp.each(count, [&](int j) { body(Channel{j}); });
    warp.sync();
  }

  template <class Term>
  __device__ __forceinline__ float mean(int count, Term term) const {
    return warp.sum(count, [&](int j) { return term(Channel{j}); }) / float(count);
  }

  template <class Term>
  __device__ __forceinline__ float most(int count, Term term) const {
    return warp.most(count, [&](int j) { return term(Channel{j}); });
  }
};

}  // namespace tx::cuda
