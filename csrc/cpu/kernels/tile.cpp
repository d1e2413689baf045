#include "cpu/tile.h"

#include "cpu/lanes.h"
#include "cpu/projection.h"

namespace tx::cpu {
inline namespace TX_ISA {
namespace {

constexpr int64_t kLeastShare = 100'000;   // The multiply-adds that repay calling on a thread.
constexpr int kPassCost = 16;              // What a pass over one number costs, in multiply-adds.
constexpr int kLeastRows = 2 * kTileRows;  // Below this, waiting for the weights takes longer than using them.

TX_INLINE bool spans_sites(const Op& op) { return op.kind == OpKind::kNorm && op.count > 0; }

TX_INLINE int count_pieces(int sites) { return ceil_div(sites, kRowsAtOnce); }

TX_INLINE void add(float* to, const float* from, int64_t count) {
  for (int64_t j = 0; j < count; j += kLanes) store(to + j, load(to + j) + load(from + j));
}

// Moves rows of `width` floats to another stride, in place.
void restride(float* rows, int count, int width, int64_t from, int64_t to) {
  for (int n = 1; n < count && from != to; ++n) {
    const int64_t r = to < from ? n : count - n;
    if (width == 1) {
      rows[r * to] = rows[r * from];
    } else {
      __builtin_memmove(rows + r * to, rows + r * from, width * sizeof(float));
    }
  }
}

// Follows the rows of an operation's value in one of its operands, without a division for each.
class OperandRows {
 public:
  TX_INLINE OperandRows(int64_t first, int sites, bool broadcast)
      : row_(broadcast ? first / sites : first), repeats_(broadcast ? sites : 1), left_(repeats_ - first % repeats_) {}

  TX_INLINE int64_t next() {
    if (--left_ > 0) return row_;
    left_ = repeats_;
    return row_++;
  }

 private:
  int64_t row_, repeats_, left_;
};

}  // namespace

int64_t record_size(const Program& program, int count) {
  int64_t size = 0;
  for (int i = 0; i < count; ++i) {
    const Slots& s = program.ops[i].slots;
    size = greater(size, greater(s.value, greater(s.slopes, s.gradient)) + buffer_size(program.ops[i]));
  }
  return size;
}

Tile::Tile(const Program& program, int count, Share share, Arena& arena)
    : ops_(program.ops),
      count_(count),
      capacity_(share.capacity),
      crew_(share.crew),
      weights_(arena.take<Weights>(count)),
      contexts_(arena.take<const float*>(share.capacity)) {
  Arena floats(program.packed), integers(program.quantized);
  for (int i = 0; i < count; ++i) {
    Weights w = take_weights(floats, program, ops_[i]);
    if (program.quantized) take_quantized_weights(integers, program, ops_[i], w);
    const int64_t widest = round_up(greater(w.quantized.depth, w.quantized.width), 32);
    word_count_ = greater(word_count_, kRowsAtOnce * widest / 2);
    const Op& op = ops_[i];
    const int operands[] = {op.addend, op.input, op.factor};
    for (const int operand : operands) {
      if (!gathers(op, operand)) continue;
      partial_count_ =
          greater(partial_count_, int64_t{capacity_} * count_pieces(op.sites) * padded(ops_[operand].width));
    }
    if (weights_) weights_[i] = w;  // Else the arena is only counting.
  }
  words_ = arena.take<int32_t>(crew_ * word_count_);
  partials_ = arena.take(3 * partial_count_);
  records_ = arena.take(capacity_ * record_size(program, count));
}

// For one row, in multiply-adds.
int64_t Tile::cost(const Op& op) const {
  if (op.kind == OpKind::kSparse) return int64_t{op.entries} * padded(op.count) / op.sites * kPassCost / 2;
  return int64_t{padded(op.width)} * (kPassCost + (op.kind == OpKind::kDense ? ops_[op.input].width : 0));
}

// Calls `body(Rows)` on blocks of a value that are small enough to stay in the cache from one pass to the next. A block
// is part of one job, or else whole jobs.
template <class Body>
void Tile::in_blocks(const Op& shape, int jobs, int64_t cost, Body body) {
  const int sites = shape.sites, pieces = spans_sites(shape) ? 1 : count_pieces(sites);
  const int together = spans_sites(shape) ? 1 : greater(1, kRowsAtOnce / sites);
  const int64_t rows = int64_t{jobs} * sites, units = int64_t{jobs} * pieces;
  // Even a cheap operation on a job's pieces is divided, so that each stays in one member's cache.
  const int64_t useful = pieces > 1 ? units / 2 : lesser(rows * cost / kLeastShare, rows / greater(sites, kLeastRows));
  const int members = static_cast<int>(clamp<int64_t>(useful, 1, crew_));
  const auto start = [&](int64_t unit) {
    return unit / pieces * sites + lesser<int64_t>(sites, round_up<int64_t>(unit % pieces * sites / pieces, kTileRows));
  };
  const auto work = [&](int member) {
    const int64_t end = units * (member + 1) / members;
    for (int64_t unit = units * member / members; unit < end; unit += together) {
      const int64_t first = start(unit);
      body(Rows{first, static_cast<int>(start(lesser(unit + together, end)) - first), member, unit});
    }
  };
  if (members == 1) return work(0);
  crew_is_free_ = false;
  for_each_worker(members, work);
  crew_is_free_ = true;
}

// c = start + a matrix. If the crew has not divided the rows, it divides the columns.
void Tile::multiply(const Matrix& matrix, Buffer a, const float* start, int64_t start_stride, Buffer c, Rows rows) {
  const int depth = matrix.exact.depth, width = matrix.exact.width;
  const int64_t useful = int64_t{greater(rows.count, kTileRows)} * depth * width / (4 * kLeastShare);
  const int parts = crew_is_free_ ? static_cast<int>(clamp<int64_t>(useful, 1, crew_)) : 1;
  const auto work = [&](int part) {
    const auto [first, count] = panel_run(width, part, parts);
    const float* own_start = start ? start + first : nullptr;
    if (const QuantizedMatrix& q = matrix.quantized; q.words) {
      multiply_rows(rows.count, a.row(rows.first), a.stride, words_ + (rows.member + part) * word_count_,
                    {q.words + int64_t{first} * ceil_div(depth, 2), q.units + first, depth, count}, own_start,
                    start_stride, c.row(rows.first) + first, c.stride);
    } else {
      cpu::multiply(rows.count, a.row(rows.first), a.stride, {matrix.exact.data + int64_t{first} * depth, depth, count},
                    own_start, start_stride, c.row(rows.first) + first, c.stride);
    }
  };
  parts == 1 ? work(0) : for_each_worker(parts, work);
}

void Tile::multiply(const SparseMatrix& matrix, Buffer from, int from_sites, Buffer to, bool adds, Rows rows) const {
  for (int64_t row = rows.first, end = row + rows.count; row < end;) {
    const int64_t job = row / matrix.sites;
    const int first = static_cast<int>(row % matrix.sites);
    const int sites = static_cast<int>(lesser<int64_t>(matrix.sites - first, end - row));
    cpu::multiply(matrix, first, sites, from.row(job * from_sites), to.row(job * matrix.sites), adds);
    row += sites;
  }
}

// Calls `body(definition, team, op, place)` for each team of an operation of core/operations.h. `place(buffer,
// operand)` is where the team begins in a buffer of the input (1), the factor (2), or the operation itself (0).
template <class Body>
void Tile::for_each_team(const Op& op, Rows rows, Body body) const {
  if (spans_sites(op)) {
    Op span = op;
    const int most = greater(op.count, kLanes / op.count * op.count);
    for (int channel = 0; channel < op.width; channel += most) {
      span.width = lesser(most, op.width - channel);
      body(Norm{}, LaneTeam{op.sites, padded(op.width), op.count}, span,
           [&](Buffer buffer, int) { return buffer.data ? buffer.row(rows.first) + channel : nullptr; });
    }
    return;
  }
  with_operation(op.kind, [&, op](auto definition) {
    OperandRows input(rows.first, op.sites, is_broadcast(op.input, op));
    OperandRows factor(rows.first, op.sites, is_broadcast(op.factor, op));
    for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      const int64_t at[] = {row, input.next(), factor.next()};
      body(definition, LaneTeam{}, op, [&](Buffer buffer, int operand) { return buffer.row(at[operand]); });
    }
  });
}

__attribute__((flatten)) void Tile::compute(int i, Rows rows) {
  const Op& op = ops_[i];
  const Weights& w = weights_[i];
  const Buffer result = values(i), input = values(op.input), factor = values(op.factor);
  if (op.kind == OpKind::kContext || op.kind == OpKind::kConstant) {
    int64_t job = rows.first / op.sites, site = rows.first % op.sites;
    for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
      const float* from = w.forward ? w.forward + site * result.stride : contexts_[job] + op.source + site * op.width;
      LaneTeam{}.each(op.width, [&](Lanes at) { store(result.row(row) + at.first, at(from)); });
      if (++site == op.sites) site = 0, ++job;
    }
  } else if (op.kind == OpKind::kDense) {
    multiply({{w.forward, ops_[op.input].width, op.width}, w.quantized}, input, w.bias, 0, result, rows);
  } else if (op.kind == OpKind::kSparse) {
    multiply(w.sparse, input, ops_[op.input].sites, result, false, rows);
  } else {
    const Buffer weight{w.forward, 0}, bias{w.bias, 0};
    for_each_team(op, rows, [&](auto definition, LaneTeam team, const Op& own, auto place) {
      const Operands operands{place(input, 1), place(factor, 2), place(weight, 0), place(bias, 0)};
      definition.forward(team, own, operands, place(result, 0));
    });
  }
}

void Tile::activate(int i, Rows rows, bool with_slopes) const {
  const Op& op = ops_[i];
  const Buffer addend = values(op.addend);
  float* const result = values(i).row(rows.first);
  const int64_t stride = padded(op.width), count = rows.count * stride;
  OperandRows from(rows.first, op.sites, is_broadcast(op.addend, op));
  for (int64_t j = 0; addend.data && j < count; j += stride) add(result + j, addend.row(from.next()), stride);
  if (op.activation == Activation::kIdentity) return;
  float* const slopes = with_slopes ? buffer(i, &Slots::slopes).row(rows.first) : nullptr;
  const float parameter = op.parameter;
  with_activation(op.activation, [=](auto kind) {
    for (int64_t j = 0; j < count; j += kLanes) {
      const Activated<Vec> a = tx::activate<decltype(kind)::value>(cpu::load(result + j), parameter);
      store(result + j, a.value);
      if (slopes) store(slopes + j, a.slope);
    }
  });
}

// Takes a value's gradient back through its activation, and hands it to the addend.
void Tile::deactivate(int i, Rows rows) const {
  const Op& op = ops_[i];
  float* const own = gradients(i).row(rows.first);
  const int64_t stride = padded(op.width), count = rows.count * stride;
  if (const float* slopes = buffer(i, &Slots::slopes).row(rows.first)) {
    for (int64_t j = 0; j < count; j += kLanes) store(own + j, cpu::load(own + j) * cpu::load(slopes + j));
  }
  if (!gradients(op.addend).data) return;
  if (op.slots.first_to_addend && !is_broadcast(op.addend, op))
    return copy(gradients(op.addend).row(rows.first), own, count);
  const Buffer addend = destination(op, op.addend, false, 0, rows);
  OperandRows to(rows.first, op.sites, is_broadcast(op.addend, op));
  for (int64_t j = 0; j < count; j += stride) add(addend.row(to.next()), own + j, stride);
}

// Where these rows add to an operand's gradient. If all sites share the operand, each piece of a job has a sum of its
// own in `partials_`, so that the crew can divide them, and `collect` adds those up.
Tile::Buffer Tile::destination(const Op& op, int operand, bool is_first, int role, Rows rows) const {
  Buffer to = gradients(operand);
  if (!gathers(op, operand)) {
    if (is_first) fill(to.row(rows.first), 0.0f, rows.count * to.stride);
    return to;
  }
  to.data = partials_ + role * partial_count_;
  fill(to.row(rows.unit), 0.0f, ceil_div(rows.count, op.sites) * to.stride);
  return count_pieces(op.sites) > 1 ? Buffer{to.row(rows.unit), 0} : to;
}

void Tile::collect(const Op& op, int operand, bool is_first, int role, int jobs) const {
  if (!gathers(op, operand)) return;
  const Buffer to = gradients(operand);
  const float* from = partials_ + role * partial_count_;
  if (is_first) fill(to.data, 0.0f, jobs * to.stride);
  for (int job = 0; job < jobs; ++job) {
    for (int piece = 0; piece < count_pieces(op.sites); ++piece, from += to.stride) add(to.row(job), from, to.stride);
  }
}

__attribute__((flatten)) void Tile::pull_back(int i, Rows rows) {
  const Op& op = ops_[i];
  const Weights& w = weights_[i];
  const Buffer own = gradients(i);
  if (op.kind == OpKind::kDense) {
    const Buffer to = gradients(op.input);
    if (!to.data) return;
    const float* start = op.slots.first_to_input ? nullptr : to.row(rows.first);
    return multiply({{w.backward, op.width, ops_[op.input].width}, w.quantized_backward}, own, start, to.stride, to,
                    rows);
  }
  const Buffer to_input = destination(op, op.input, op.slots.first_to_input, 1, rows);
  const Buffer to_factor = destination(op, op.factor, op.slots.first_to_factor, 2, rows);
  if (!to_input.data && !to_factor.data) return;
  const Buffer input = values(op.input), factor = values(op.factor), weight{w.forward, 0};
  for_each_team(op, rows, [&](auto definition, LaneTeam team, const Op& span, auto place) {
    definition.backward(team, span, {place(input, 1), place(factor, 2), place(weight, 0), nullptr},
                        {place(own, 0), place(to_input, 1), place(to_factor, 2)});
  });
}

void Tile::forward(int jobs, bool with_slopes) {
  for (int i = 1; i < count_; ++i) {
    in_blocks(ops_[i], jobs, cost(ops_[i]), [&](Rows rows) { compute(i, rows), activate(i, rows, with_slopes); });
  }
  const Op& last = ops_[count_ - 1];
  for (int job = 0; job < jobs; ++job) restride(output(job), last.sites, last.width, padded(last.width), last.width);
}

void Tile::backward(int jobs) {
  const Op& last = ops_[count_ - 1];
  for (int job = 0; job < jobs; ++job) restride(output(job), last.sites, last.width, last.width, padded(last.width));
  for (int i = count_ - 1; i > 0; --i) {
    const Op& op = ops_[i];
    if (op.slots.gradient < 0) continue;
    if (op.kind == OpKind::kSparse) {
      Op shape = op;
      shape.sites = ops_[op.input].sites;
      in_blocks(shape, jobs, cost(shape), [&](Rows rows) {
        multiply(weights_[i].sparse_backward, gradients(i), op.sites, gradients(op.input), !op.slots.first_to_input,
                 rows);
      });
      continue;
    }
    in_blocks(op, jobs, cost(op), [&](Rows rows) { deactivate(i, rows), pull_back(i, rows); });
    collect(op, op.addend, op.slots.first_to_addend, 0, jobs);
    collect(op, op.input, op.slots.first_to_input, 1, jobs);
    collect(op, op.factor, op.slots.first_to_factor, 2, jobs);
  }
}

}  // namespace TX_ISA
}  // namespace tx::cpu
