// Part of a warp, working on one row. It is a team in the sense of core/solver.h.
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
  __device__ __forceinline__ bool leads() const { return member_ == 0; }

  // Most loops here run once or twice, and unrolling them would only add code.
  template <int kUnroll = 1, class Body>
  __device__ __forceinline__ void each(int count, Body body) const {
#pragma unroll kUnroll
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
  static __device__ __forceinline__ float add(float a, float b) { return __fadd_rn(a, b); }
  static __device__ __forceinline__ double add(double a, double b) { return __dadd_rn(a, b); }

  int width_, member_;
  unsigned mask_;
};

}  // namespace tx::cuda
