// A program's forward and backward passes over a tile of rows, by one block.
//
// A row is one site of one job, and has a record in shared memory. A value with one site is computed again in each row,
// so rows never meet, and the latent's gradient in a row is that site's share of the job's. The weights are copied
// to shared memory if they fit beside the records, and are otherwise streamed from the L2 cache for each tile.
#pragma once

#include "core/operations.h"
#include "cuda/pack.cuh"
#include "cuda/team.cuh"

namespace tx::cuda {

// A record begins with this. The buffers of core/slots.h follow, each padded with zeros to whole quads.
struct alignas(16) RowHeader {
  int row, site;  // `row` is that of the batch.
  float sums[3];  // The fields of its RowLoss.
};
constexpr int kHeaderQuads = sizeof(RowHeader) / sizeof(float4);

// Calls body(row, j) for each cell of a matrix, with all the block's threads.
template <class Body>
__device__ __forceinline__ void for_each_cell(int rows, int width, Body body) {
  const int down = blockDim.x / width, along = blockDim.x % width;
#pragma unroll 1
  for (int row = threadIdx.x / width, j = threadIdx.x % width; row < rows;) {
    body(row, j);
    row += down, j += along;
    if (j >= width) ++row, j -= width;
  }
}

// The records come first in the block's shared memory. Places in it are counted in quads, which are float4s.
struct Tile {
  const float4* packed;
  int copy, copied_quads;  // Where the block keeps the packed weights, and how much of them: all or nothing.
  int count;               // Of the program's operations.
  int rows, stride;
  const float4* quantized = nullptr;  // These two serve the passes that are in `fp16`.
  Staging staging{};

  static TX_INLINE int place(int64_t slot) { return kHeaderQuads + static_cast<int>(slot) / 4; }

  template <class T = float>
  __device__ __forceinline__ T* at(int row, int quad) const {
    return reinterpret_cast<T*>(shared_memory<float4>() + row * stride + quad);
  }

  __device__ __forceinline__ RowHeader& header(int row) const { return *at<RowHeader>(row, 0); }
  __device__ __forceinline__ const float4* weights() const { return copied_quads ? at<float4>(0, copy) : packed; }
  __device__ __forceinline__ const PackedOp& op(int i) const { return reinterpret_cast<const PackedOp*>(weights())[i]; }

  // Where an operation's buffers are in a record; -1 if there is no such operation or buffer.
  __device__ __forceinline__ int value_of(int i) const { return i < 0 ? -1 : place(op(i).op.slots.value); }
  __device__ __forceinline__ int gradient_of(int i) const {
    return i < 0 || op(i).op.slots.gradient < 0 ? -1 : place(op(i).op.slots.gradient);
  }

  // A barrier must follow.
  __device__ __forceinline__ void load_weights() const {
    for (int i = threadIdx.x; i < copied_quads; i += blockDim.x) at<float4>(0, copy)[i] = packed[i];
  }

  // Sets operation i's value in the first `used` rows to `cell(row, j)`. A barrier must follow.
  template <class Cell>
  __device__ __forceinline__ void fill(int i, int used, Cell cell) const {
    const int width = op(i).op.width, to = value_of(i);
    for_each_cell(used, round_up(width, 4), [&](int row, int j) { at(row, to)[j] = j < width ? cell(row, j) : 0.0f; });
  }

  // Output quads [first_quad, first_quad + quads) of a kDense, without its addend.
  __device__ __forceinline__ Product product_of(const PackedOp& p, int used, int first_quad, int quads, int to) const {
    return {weights(), p.forward, first_quad, quads, value_of(p.op.input), to, p.bias, false, height_for(used), stride};
  }

  // Runs the operations before `end` on the first `used` rows, and ends with a barrier if there are any. The output is
  // left without its activation, which its reader applies: the widest slopes of most decoders then need no buffer.
  __device__ __forceinline__ void forward(int end, int used, const Context& context, bool fp16) const {
    for (int i = 1; i < end; ++i) {
      const PackedOp& p = op(i);
      if (p.op.kind == OpKind::kDense) {
        apply(product_of(p, used, 0, p.forward.output_quads, value_of(i)), p.half_forward, fp16, used);
      } else if (p.op.input < 0) {
        read(i, used, context);
      } else {
        compute(p, used);
      }
      __syncthreads();
      const Activation activation = i + 1 < count ? p.op.activation : Activation::kIdentity;
      if (activation == Activation::kIdentity && p.op.addend < 0) continue;
      activate(p.op, activation, used);
      __syncthreads();
    }
  }

  // Takes the gradient that has replaced the output back to the latent, and ends with a barrier.
  __device__ __forceinline__ void backward(int used, bool fp16) const {
    for (int i = count - 1; i > 0; --i) {
      const PackedOp& p = op(i);
      if (p.op.slots.gradient < 0) continue;
      if (p.op.slots.slopes >= 0 || gradient_of(p.op.addend) >= 0) {
        activation_backward(p.op, used);
        __syncthreads();
      }
      if (gradient_of(p.op.input) < 0 && gradient_of(p.op.factor) < 0) continue;
      if (p.op.kind == OpKind::kDense) {
        apply({weights(), p.backward, 0, p.backward.output_quads, gradient_of(i), gradient_of(p.op.input), -1,
               !p.op.slots.first_to_input, height_for(used), stride},
              p.half_backward, fp16, used);
      } else {
        operation_backward(p, used);
      }
      __syncthreads();
    }
  }

 private:
  __device__ __forceinline__ float* buffer(int row, int quad) const { return quad < 0 ? nullptr : at(row, quad); }

  __device__ __forceinline__ const float* floats(int quad) const {
    return reinterpret_cast<const float*>(weights() + quad);
  }

  __device__ __forceinline__ Operands operands(const PackedOp& p, int row) const {
    return {buffer(row, value_of(p.op.input)), buffer(row, value_of(p.op.factor)), floats(p.weight), floats(p.bias)};
  }

  __device__ __forceinline__ void apply(const Product& product, const HalfMatrix& half, bool fp16, int used) const {
    if (fp16 && half.depth) return HalfProduct{product, quantized, half, staging, used}.run();
    multiply(product);
  }

  // A kContext or a kConstant.
  __device__ __forceinline__ void read(int i, int used, const Context& context) const {
    const PackedOp& p = op(i);
    fill(i, used, [&](int row, int j) {
      const RowHeader& own = header(row);
      const float* from = p.op.kind == OpKind::kConstant ? floats(p.weight) : context.of_row(own.row) + p.op.source;
      return from[(own.site < p.op.sites ? own.site : 0) * p.op.width + j];
    });
  }

  __device__ __forceinline__ void compute(const PackedOp& p, int used) const {
    const ChannelTeam team{WarpTeam(p.team)};
    for (int row = team.warp.first_row(); row < used; row += team.warp.count()) {
      float* const result = at(row, place(p.op.slots.value));
      team.warp.each(-p.op.width & 3, [&](int j) { result[p.op.width + j] = 0.0f; });
      with_operation(p.op.kind, [&](auto definition) { definition.forward(team, p.op, operands(p, row), result); });
    }
  }

  // A pass of its own spreads the exponentials over all threads, and leaves the products free of the kind.
  __device__ __forceinline__ void activate(const Op& op, Activation activation, int used) const {
    const int width = op.width, values = place(op.slots.value), addend = value_of(op.addend);
    const int slopes = op.slots.slopes < 0 ? -1 : place(op.slots.slopes);
    const float parameter = op.parameter;
    with_activation(activation, [&](auto kind) {
      for_each_cell(used, round_up(width, 4), [&](int row, int j) {
        const float x = addend < 0 ? at(row, values)[j] : at(row, values)[j] + at(row, addend)[j];
        const Activated<float> a = tx::activate<decltype(kind)::value>(x, parameter);
        at(row, values)[j] = j < width ? a.value : 0.0f;
        if (slopes >= 0) at(row, slopes)[j] = j < width ? a.slope : 0.0f;
      });
    });
  }

  // Takes a value's gradient back through its activation, and hands it to the addend.
  __device__ __forceinline__ void activation_backward(const Op& op, int used) const {
    const int own = place(op.slots.gradient), addend = gradient_of(op.addend);
    const int slopes = op.slots.slopes < 0 ? -1 : place(op.slots.slopes);
    const bool first = op.slots.first_to_addend;
    for_each_cell(used, round_up(op.width, 4), [&](int row, int j) {
      float& gradient = at(row, own)[j];
      if (slopes >= 0) gradient *= at(row, slopes)[j];
      if (addend >= 0) at(row, addend)[j] = first ? gradient : __fadd_rn(at(row, addend)[j], gradient);
    });
  }

  __device__ __forceinline__ void operation_backward(const PackedOp& p, int used) const {
    const ChannelTeam team{WarpTeam(p.team)};
    for (int row = team.warp.first_row(); row < used; row += team.warp.count()) {
      const Gradients g{at(row, place(p.op.slots.gradient)), buffer(row, gradient_of(p.op.input)),
                        buffer(row, gradient_of(p.op.factor))};
      const auto clear = [&](float* to, int width) { team.each(round_up(width, 4), [&](Channel c) { c.set(to, 0); }); };
      if (p.op.slots.first_to_input) clear(g.input, p.input_width);
      if (p.op.slots.first_to_factor) clear(g.factor, p.factor_width);
      with_operation(p.op.kind, [&](auto definition) { definition.backward(team, p.op, operands(p, row), g); });
    }
  }
};

// The quads of a record that holds the buffers of a program's first `count` operations.
int64_t record_quads(const Program& program, int count);

// With an odd stride, eight adjacent records start in different banks.
inline int64_t stride_for(int64_t quads) { return quads | 1; }

// The threads that a tile of so many rows keeps busy, if the kernel has work for `per_row` of them on each.
int threads_for(const Layout& layout, int rows, int per_row);

// The tallest tile, up to what holds `wanted` rows, whose `quads(rows)` of shared memory the device has.
template <class Quads>
int tallest_tile(int64_t wanted, const Limits& device, Quads quads) {
  int rows = height_for(static_cast<int>(lesser<int64_t>(wanted, kMaxThreads)));
  while (rows > 0 && (height_for(rows) > rows || quads(rows) * int{sizeof(float4)} > device.shared_bytes)) --rows;
  return rows;
}

// Throws std::invalid_argument unless the device has so many quads of shared memory for one row.
void require_room(int64_t quads, const Limits& device);

// No more blocks than the device runs at once, so each must loop over the work.
Shape shape_for(int64_t blocks, int threads, int64_t quads, const Limits& device);

}  // namespace tx::cuda
