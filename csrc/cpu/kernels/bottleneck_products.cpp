#include "cpu/bottleneck_products.h"

#include "cpu/quantized.h"

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

constexpr int kPanelColumns = kTileVecs * kLanes;

// The size of the fewest, nearly equal blocks of at most `most`, which is a multiple of `grain`.
int block_size(int total, int most, int grain) { return round_up(ceil_div(total, ceil_div(total, most)), grain); }

// A matrix with a narrow side takes longer to convert than it saves.
Arithmetic suited_to(int height, int width, Arithmetic wanted) {
  constexpr int kLeastSide = 32;
  return {wanted.team, wanted.quantized && lesser(height, width) >= kLeastSide && has_fast_integers()};
}

}  // namespace

Rows take_rows(Arena& arena, int64_t rows, int width) {
  // An odd number of cache lines keeps the rows of a power-of-two width from falling into the same few cache sets.
  constexpr int kLine = 16;
  const int64_t stride = (ceil_div(width, kLine) | (width > 8 * kLine)) * kLine;
  return {arena.take(rows * stride + kLanes), stride};
}

struct WeightMatrix::Block {
  int row, column, depth, width;
  float* data;

  PackedMatrix floats() const { return {data, depth, width}; }
  QuantizedMatrix integers() const { return {reinterpret_cast<int32_t*>(data + padded(width)), data, depth, width}; }
};

WeightMatrix::WeightMatrix(Arena& arena, PackingBuffer* shared, Source source, int depth, int width,
                           Arithmetic arithmetic)
    : source_(source),
      depth_(depth),
      width_(width),
      block_depth_(lesser(depth, block_size(depth, kMaxQuantizedDepth, kLanes))),
      arithmetic_(suited_to(depth, width, arithmetic)),
      own_(nullptr),
      shared_(shared) {
  block_words_ = arithmetic_.quantized ? 1 + ceil_div(block_depth_, 2) : block_depth_;
  const int64_t floats = packed_size(ceil_div(depth, block_depth_) * block_words_, width);
  if (shared) {
    shared->floats = greater(shared->floats, floats);
  } else {
    own_ = arena.take(floats);
  }
}

template <class Body>
TX_INLINE void WeightMatrix::for_each_block(Body body) const {
  arithmetic_.team.share(width_, kPanelColumns, [&](int column, int width) {
    float* data = shared_ ? shared_->data : own_;
    if (column > 0) data += int64_t{column} * ceil_div(depth_, block_depth_) * block_words_;
    for (int row = 0; row < depth_; row += block_depth_, data += packed_size(block_words_, width)) {
      body(Block{row, column, lesser(block_depth_, depth_ - row), width, data});
    }
  });
}

void WeightMatrix::pack_once() const {
  if (own_) pack();
}

void WeightMatrix::take_turn() const {
  if (shared_) pack();
}

void WeightMatrix::pack() const {
  for_each_block([&](const Block& block) {
    const auto pack_columns = [&](int column, int width, float* to) {
      const float* from =
          source_.data + block.row * source_.depth_stride + (block.column + column) * source_.width_stride;
      return cpu::pack(from, block.depth, width, source_.depth_stride, source_.width_stride, to);
    };
    if (!arithmetic_.quantized) return void(pack_columns(0, block.width, block.data));
    const QuantizedMatrix whole = block.integers();
    for_each_panel(block.width, [&](int column, int vecs) {
      alignas(64) float panel[kMaxQuantizedDepth * kPanelColumns];
      const int width = lesser(vecs * kLanes, block.width - column);
      quantize(pack_columns(column, width, panel),
               {whole.words + int64_t{column} * ceil_div(block.depth, 2), whole.units + column, block.depth, width});
    });
  });
}

void WeightMatrix::multiply(int rows, Rows a, Rows start, Rows c) const {
  for_each_block([&](const Block& block) {
    const Rows before = block.row == 0 ? start : c;
    const float* first = before.data ? before.data + block.column : nullptr;
    const auto run = [&](const auto& b) {
      cpu::multiply(rows, a.data + block.row, a.stride, b, first, before.stride, c.data + block.column, c.stride);
    };
    arithmetic_.quantized ? run(block.integers()) : run(block.floats());
  });
}

GradientSum::GradientSum(Arena& arena, float* gradient, int outputs, int inputs, bool in_place, Arithmetic arithmetic)
    : gradient_(gradient), arithmetic_(suited_to(outputs, inputs, arithmetic)) {
  in_place = in_place && inputs % kLanes == 0;
  transposed_ = !in_place && packed_size(inputs, outputs) <= packed_size(outputs, inputs);
  height_ = transposed_ ? inputs : outputs;
  width_ = transposed_ ? outputs : inputs;
  sums_ = in_place ? Rows{gradient, width_} : take_rows(arena, height_, width_);
}

void GradientSum::clear() const {
  arithmetic_.team.share(height_, kLanes, [&](int row, int rows) { fill(sums_[row], 0.0f, rows * sums_.stride); });
}

void GradientSum::add_outer_products(int rows, Rows output_grads, Rows inputs) const {
  if (rows == 0) return;
  const Rows a = transposed_ ? inputs : output_grads, b = transposed_ ? output_grads : inputs;
  const auto product = arithmetic_.quantized ? add_quantized_transposed_product : add_transposed_product;
  const int block_depth = block_size(rows, kMaxTransposedDepth, 2);
  const auto add_part = [&](int first, int height, int column, int width) {
    for (int i = first; i < first + height; i += kMaxTransposedRows) {
      for (int k = 0; k < rows; k += block_depth) {
        product(lesser(block_depth, rows - k), lesser(kMaxTransposedRows, first + height - i), width, a[k] + i,
                a.stride, b[k] + column, b.stride, sums_[i] + column, sums_.stride);
      }
    }
  };
  if (height_ > width_) {
    arithmetic_.team.share(height_, kLanes, [&](int first, int count) { add_part(first, count, 0, width_); });
  } else {
    arithmetic_.team.share(width_, kPanelColumns, [&](int first, int count) { add_part(0, height_, first, count); });
  }
}

void GradientSum::add_column_sums(int rows, Rows output_grads) const {
  arithmetic_.team.share(width_, kPanelColumns, [&](int first, int count) {
    for (int j = first; j < first + count; j += kLanes) {
      const Vec total = sum_down(output_grads.data + j, output_grads.stride, rows, [](Vec a, Vec b) { return a + b; });
      store(sums_.data + j, load(sums_.data + j) + total);
    }
  });
}

void GradientSum::add(const GradientSum& other) const {
  for (int i = 0; i < height_; ++i) {
    for (int j = 0; j < width_; j += kLanes) store(sums_[i] + j, load(sums_[i] + j) + load(other.sums_[i] + j));
  }
}

void GradientSum::write() const {
  if (sums_.data == gradient_) return;
  arithmetic_.team.share(height_, kLanes, [&](int first, int count) {
    if (transposed_) return transpose(sums_[first], sums_.stride, count, width_, gradient_ + first, height_);
    for (int64_t i = first; i < first + count; ++i) copy(gradient_ + i * width_, sums_[i], width_);
  });
}

}  // namespace TX_ISA
}  // namespace tx::cpu
