// Giving each of a program's buffers a place in a job's record, for every device. Host code only.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/operations.h"

namespace tx {

// Sets every operation's `slots`, and returns the record's length. `size_of(op)` is that of one of its buffers.
//
// Operation i runs forward at time i and backward at time 2n - 1 - i. Buffers that are never in use at the same time
// share a place, so a chain needs only two values and two gradients, besides its slopes. Without `output_slopes`,
// the last operation gets no buffer for them.
template <class Size>
int64_t plan_slots(std::vector<Op>& ops, bool backward, bool output_slopes, Size size_of) {
  const int n = static_cast<int>(ops.size());
  const auto back = [n](int i) { return 2 * n - 1 - i; };
  std::vector<char> varies(n);
  std::vector<int> last_read(n), first_gradient(n, -1);
  for (int i = 0; i < n; ++i) {
    const Op& op = ops[i];
    varies[i] = backward && i == 0;
    for (const int operand : {op.input, op.factor, op.addend}) varies[i] |= operand >= 0 && varies[operand];
    bool reads_operands = false;
    with_operation(op.kind, [&](auto definition) { reads_operands = varies[i] && definition.kReadsOperands; });
    last_read[i] = i;
    const auto read = [&](int operand, int time) {
      if (operand >= 0) last_read[operand] = std::max(last_read[operand], time);
    };
    read(op.addend, i), read(op.input, reads_operands ? back(i) : i), read(op.factor, reads_operands ? back(i) : i);
  }
  last_read[n - 1] = back(n - 1);
  for (int i = n - 1; i >= 0; --i) {
    const auto is_first = [&](int operand) {
      if (operand < 0 || !varies[operand] || first_gradient[operand] >= 0) return false;
      first_gradient[operand] = back(i);
      return true;
    };
    ops[i].slots = {-1, -1, -1, is_first(ops[i].addend), is_first(ops[i].input), is_first(ops[i].factor)};
  }

  struct Buffer {
    int64_t begin, end;
    int from, until;
  };
  std::vector<Buffer> placed;  // By their beginnings.
  int64_t length = 0;
  const auto place = [&](const Op& op, int from, int until) {
    const int64_t size = size_of(op);
    int64_t begin = 0;
    for (const Buffer& other : placed) {
      if (other.begin >= begin + size) break;
      if (other.from <= until && from <= other.until) begin = std::max(begin, other.end);
    }
    const auto after = std::find_if(placed.begin(), placed.end(), [&](const Buffer& b) { return b.begin > begin; });
    placed.insert(after, {begin, begin + size, from, until});
    length = std::max(length, begin + size);
    return begin;
  };
  // The longest-lived go first, which leaves no gaps between them.
  for (int i = 0; i < n - !output_slopes; ++i) {
    if (varies[i] && ops[i].activation != Activation::kIdentity) ops[i].slots.slopes = place(ops[i], i, back(i));
  }
  // Then the largest. A forward pass keeps its order, so that one that stops early uses only the start of the record.
  std::vector<int> order(n);
  std::iota(order.begin(), order.end(), 0);
  const auto is_larger = [&](int a, int b) { return size_of(ops[a]) > size_of(ops[b]); };
  if (backward) std::stable_sort(order.begin(), order.end(), is_larger);
  for (const int i : order) ops[i].slots.value = place(ops[i], i, last_read[i]);
  if (varies[n - 1]) ops[n - 1].slots.gradient = ops[n - 1].slots.value;
  for (int i = n - 2; i >= 0; --i) {
    if (first_gradient[i] >= 0) ops[i].slots.gradient = place(ops[i], first_gradient[i], back(i));
  }
  return length;
}

}  // namespace tx
