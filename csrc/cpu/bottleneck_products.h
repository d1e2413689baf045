// The bottleneck's matrix products: of any size, in float32 or 16-bit integers, by one thread or by a team.
#pragma once

#include "cpu/arena.h"
#include "cpu/gemm.h"
#include "cpu/threads.h"

namespace tx::cpu {
inline namespace TX_ISA {

// Rows of floats, with room to read a whole vector from any column.
struct Rows {
  float* data;
  int64_t stride;

  TX_INLINE float* operator[](int64_t row) const { return data + row * stride; }
  TX_INLINE Rows from(int64_t row) const { return {(*this)[row], stride}; }
  TX_INLINE Rows from_column(int column) const { return {data + column, stride}; }
};

Rows take_rows(Arena& arena, int64_t rows, int width);

// Calls `body(column, lanes in use)` for each vector of a row.
template <class Body>
TX_INLINE void for_each_vector(int width, Body body) {
  int column = 0;
  for (; column + kLanes <= width; column += kLanes) body(column, kLanes);
  if (column < width) body(column, width - column);
}

// The threads that share each operation. A team of several must not be used from within a parallel region.
struct Team {
  int size;

  // Calls `body(first, count)` for each member's share of [0, total), which begins at a multiple of `grain`.
  template <class Body>
  TX_INLINE void share(int total, int grain, Body body) const {
    if (size == 1) return body(0, total);
    const int each = round_up(ceil_div(total, size), grain);
    for_each_worker(ceil_div(total, each), [&](int i) { body(i * each, lesser(each, total - i * each)); });
  }
};

struct Arithmetic {
  Team team;
  bool quantized;  // Products that are large enough to gain by it are made in 16-bit integers.
};

// Memory in which matrices take turns, each packed when it is about to be used.
struct PackingBuffer {
  float* data;
  int64_t floats;  // The most that any of them needs.
};

// A depth x width matrix as the right operand of products. Each member of the team has a strip of its columns, cut into
// blocks of rows so that a panel stays in the cache.
class WeightMatrix {
 public:
  // Element (k, j) is data[k * depth_stride + j * width_stride].
  struct Source {
    const float* data;
    int64_t depth_stride, width_stride;
  };

  WeightMatrix() = default;
  // With `shared` null, it has memory of its own.
  WeightMatrix(Arena& arena, PackingBuffer* shared, Source source, int depth, int width, Arithmetic arithmetic);

  // Call this once, before any product.
  void pack_once() const;
  // Call this before each run of products, between which no other matrix may be used.
  void take_turn() const;

  // c = start + a * this. `start` may be null (zero), one row with stride 0 (a bias), or c itself.
  void multiply(int rows, Rows a, Rows start, Rows c) const;

 private:
  struct Block;

  template <class Body>
  void for_each_block(Body body) const;
  void pack() const;

  Source source_;
  int depth_, width_, block_depth_, block_words_;
  Arithmetic arithmetic_;
  float* own_;
  const PackingBuffer* shared_;
};

// One worker's share of the gradient of an outputs x inputs weight; a bias has one row.
class GradientSum {
 public:
  GradientSum() = default;
  // With `in_place`, which is for a single worker, it sums in `gradient` itself where the layout allows.
  GradientSum(Arena& arena, float* gradient, int outputs, int inputs, bool in_place, Arithmetic arithmetic);

  void clear() const;
  void add_outer_products(int rows, Rows output_grads, Rows inputs) const;
  void add_column_sums(int rows, Rows output_grads) const;
  void add(const GradientSum& other) const;
  void write() const;

 private:
  float* gradient_;
  bool transposed_;  // Unless that wastes more on padding to whole vectors.
  int height_, width_;
  Rows sums_;
  Arithmetic arithmetic_;
};

}  // namespace TX_ISA
}  // namespace tx::cpu
