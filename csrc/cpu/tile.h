// A program's forward and backward passes over a tile of jobs.
#pragma once

#include "cpu/weights.h"

namespace tx::cpu {
inline namespace TX_ISA {

struct Share {
  int capacity;  // The most jobs in a tile.
  int crew;      // The threads that share each of its large operations. The results do not depend on their number.
};

// A buffer holds a row for each site of each job, padded to whole vectors.
class Tile {
 public:
  // The tile runs the first `count` operations of `program`.
  Tile(const Program& program, int count, Share share, Arena& arena);

  TX_INLINE void load(int job, const float* latent, const float* context) {
    copy(values(0).row(job), latent, ops_[0].width);
    contexts_[job] = context;
  }

  // Where a job's outputs lie after `forward`, without gaps, and where to put their gradient before `backward`.
  TX_INLINE float* output(int job) const { return values(count_ - 1).row(int64_t{job} * ops_[count_ - 1].sites); }

  // For the latent, after `backward`.
  TX_INLINE float* gradient(int job) const { return gradients(0).row(job); }

  void forward(int jobs, bool with_slopes);
  void backward(int jobs);

 private:
  struct Buffer {
    float* data;  // Null if there is none.
    int64_t stride;

    TX_INLINE float* row(int64_t r) const { return data ? data + r * stride : nullptr; }
  };

  // Rows of one operation's value, and the member of the crew that works on them.
  struct Rows {
    int64_t first;
    int count, member;
    int64_t unit;  // The first of the jobs, or of the pieces of jobs, that they are.
  };

  struct Matrix {
    PackedMatrix exact;
    QuantizedMatrix quantized;
  };

  TX_INLINE Buffer buffer(int i, int64_t Slots::* slot) const {
    if (i < 0 || ops_[i].slots.*slot < 0) return {nullptr, 0};
    return {records_ + ops_[i].slots.*slot * capacity_, padded(ops_[i].width)};
  }
  TX_INLINE Buffer values(int i) const { return buffer(i, &Slots::value); }
  TX_INLINE Buffer gradients(int i) const { return buffer(i, &Slots::gradient); }
  TX_INLINE bool is_broadcast(int operand, const Op& op) const {
    return operand >= 0 && ops_[operand].sites < op.sites;
  }
  TX_INLINE bool gathers(const Op& op, int operand) const {
    return op.kind != OpKind::kSparse && is_broadcast(operand, op) && ops_[operand].slots.gradient >= 0;
  }

  template <class Body>
  void in_blocks(const Op& shape, int jobs, int64_t cost, Body body);
  template <class Body>
  void for_each_team(const Op& op, Rows rows, Body body) const;

  void multiply(const Matrix& matrix, Buffer a, const float* start, int64_t start_stride, Buffer c, Rows rows);
  void multiply(const SparseMatrix& matrix, Buffer from, int from_sites, Buffer to, bool adds, Rows rows) const;
  void compute(int i, Rows rows);
  void activate(int i, Rows rows, bool with_slopes) const;
  void deactivate(int i, Rows rows) const;
  void pull_back(int i, Rows rows);
  Buffer destination(const Op& op, int operand, bool is_first, int role, Rows rows) const;
  void collect(const Op& op, int operand, bool is_first, int role, int jobs) const;
  int64_t cost(const Op& op) const;

  const Op* ops_;
  int count_, capacity_, crew_;
  bool crew_is_free_ = true;
  Weights* weights_;        // [count]
  const float** contexts_;  // [capacity]
  int64_t word_count_ = 0, partial_count_ = 0;
  int32_t* words_;   // [crew, word_count], for the quantized products.
  float* partials_;  // [3, partial_count], for the addend, the input and the factor.
  float* records_;
};

// The floats that a tile needs for each job.
int64_t record_size(const Program& program, int count);

}  // namespace TX_ISA
}  // namespace tx::cpu
