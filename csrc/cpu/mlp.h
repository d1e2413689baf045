// An MLP's forward and backward passes over a tile of rows, on one thread.
#pragma once

#include "core/projection.h"
#include "cpu/arena.h"
#include "cpu/gemm.h"
#include "cpu/projection.h"
#include "cpu/quantized.h"
#include "cpu/threads.h"

namespace tx::cpu {
inline namespace TX_ISA {

// The packed form of a layer: its bias, its weights for the forward pass, and those for the backward pass if wanted.
struct PackedLayer {
  float *bias, *forward, *backward;
};

// Lays out the next layer of `mlp.packed`.
TX_INLINE PackedLayer take_layer(Arena& arena, const Mlp& mlp, const Layer& layer) {
  if (layer.diagonal) return {arena.take(padded(layer.outputs)), arena.take(padded(layer.outputs)), nullptr};
  return {arena.take(padded(layer.outputs)), arena.take(packed_size(layer.inputs, layer.outputs)),
          mlp.backward ? arena.take(packed_size(layer.outputs, layer.inputs)) : nullptr};
}

// Both matrices are empty for a layer that stays in float32.
struct QuantizedLayer {
  QuantizedMatrix forward, backward;
};

// Rows of every buffer are padded to whole vectors.
class MlpTile {
 public:
  // The tile runs the first `depth` layers of `mlp`, on up to `capacity` rows.
  MlpTile(const Mlp& mlp, int depth, int capacity, bool with_backward, Arena& arena);

  // Where to put a row's input before `forward`, and where its gradient lies after `backward`.
  TX_INLINE float* input(int row) const { return buffers_[0] + int64_t{row} * input_stride_; }

  // Where a row's output lies after `forward`, and where to put its gradient before `backward`.
  TX_INLINE float* output(int row) const { return buffers_[depth_ % 2] + int64_t{row} * output_stride_; }

  void forward(int rows);
  void backward(int rows);

 private:
  const Layer* layers_;
  int depth_, input_stride_, output_stride_;
  PackedLayer* packed_;        // [depth]
  QuantizedLayer* quantized_;  // [depth]
  float** slopes_;             // [depth] of the activations' derivatives; null where there is no need.
  float* buffers_[2];          // Layer l reads buffers_[l % 2] and writes the other.
};

// Rows per tile: enough to pay for streaming the weights, few enough for the activations to stay in the second-level
// cache, and such that each worker gets a whole number of equal tiles.
TX_INLINE int tile_rows(int64_t rows, int workers) {
  const int64_t share = ceil_div<int64_t>(rows, workers);
  return static_cast<int>(ceil_div(share, ceil_div<int64_t>(share, 48)));
}

// One worker's access to the jobs of a launch.
struct Jobs {
  Tickets& tickets;
  Interrupt* interrupt;
  int worker;

  TX_INLINE int64_t take(int64_t count) const { return tickets.take(count); }
  TX_INLINE bool are_cancelled() const { return interrupt && interrupt->poll(worker); }
};

// Runs `Worker(params, rows per tile, arena).run(Jobs)` on each thread, over `jobs` jobs.
template <class Worker, class Params>
TX_INLINE int64_t launch_workers(const Params& params, int64_t jobs, Launch launch) {
  if (jobs == 0) return 0;
  const int workers = static_cast<int>(lesser<int64_t>(launch.threads, jobs)), rows = tile_rows(jobs, workers);
  Arena counter;
  Worker{params, rows, counter};
  if (launch.workspace) {
    Tickets tickets;
    for_each_worker(workers, [&](int worker) {
      Arena arena(static_cast<char*>(launch.workspace) + worker * counter.bytes());
      Worker(params, rows, arena).run(Jobs{tickets, launch.interrupt, worker});
    });
  }
  return workers * counter.bytes();
}

}  // namespace TX_ISA
}  // namespace tx::cpu
