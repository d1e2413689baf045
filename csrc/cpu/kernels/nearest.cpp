#include "cpu/workers.h"

namespace tx::cpu {
namespace {

// The scores are the program's last value. They are made one panel at a time and reduced while still in the first-level
// cache; each lane keeps its own minimum until the group ends.
class Searcher {
 public:
  Searcher(const NearestParams& params, Share share, Arena& arena)
      : p_(params),
        last_(params.program.ops[params.program.count - 1]),
        depth_(params.program.ops[last_.input].width),
        capacity_(share.capacity),
        tile_(params.program, params.program.count - 1, share, arena),
        scores_(arena.take(capacity_ * kSpan)),
        best_(arena.take<Best>(int64_t{capacity_} * params.groups)) {
    Arena weights(p_.program.packed);
    for (int i = 0; i < p_.program.count; ++i) table_ = take_weights(weights, p_.program, p_.program.ops[i]);
    for (int lane = 0; lane < kLanes; ++lane) lanes_[lane] = lane;
  }

  void run(Jobs jobs) {
    const int inputs = p_.program.inputs(), size = last_.width / p_.groups;
    for (int64_t first; (first = jobs.take(capacity_)) < p_.rows && !jobs.are_cancelled();) {
      const int rows = static_cast<int>(lesser<int64_t>(capacity_, p_.rows - first));
      for (int r = 0; r < rows; ++r) tile_.load(r, p_.queries + (first + r) * inputs, nullptr);
      tile_.forward(rows, false);
      for (int i = 0; i < rows * p_.groups; ++i) best_[i] = {splat(kInfinity), IntVec{} + i % p_.groups * size};
      for_each_panel(last_.width, [&](int column, int vecs) {
        const PackedMatrix panel{table_.forward + int64_t{column} * depth_, depth_, vecs * kLanes};
        multiply(rows, tile_.output(0), padded(depth_), panel, table_.bias + column, 0, scores_, kSpan);
        for (int group = column / size; group < p_.groups && group * size < column + panel.width; ++group) {
          update(rows, group, column, vecs, group * size, (group + 1) * size);
        }
      });
      for (int i = 0; i < rows * p_.groups; ++i) p_.indices[first * p_.groups + i] = winner(best_[i]);
    }
  }

 private:
  static constexpr int kSpan = kTileVecs * kLanes;
  static constexpr float kInfinity = __builtin_inff();

  struct Best {
    Vec score;
    IntVec index;
  };

  // Takes in the panel's scores for the outputs in [begin, end).
  TX_INLINE void update(int rows, int group, int column, int vecs, int begin, int end) {
    for (int v = 0; v < vecs; ++v) {
      const IntVec index = lanes_ + (column + v * kLanes);
      const Vec outside = index < begin ? splat(kInfinity) : index < end ? Vec{} : splat(kInfinity);
      for (int r = 0; r < rows; ++r) {
        Best& best = best_[r * p_.groups + group];
        const Vec score = load(scores_ + r * kSpan + v * kLanes) + outside, before = best.score;
        best = {score < before ? score : before, score < before ? index : best.index};
      }
    }
  }

  // Indices are below 2^24, so floats hold them exactly.
  static TX_INLINE int winner(const Best& best) {
    const Vec index = __builtin_convertvector(best.index, Vec);
    return static_cast<int>(least(best.score == splat(least(best.score)) ? index : splat(kInfinity)));
  }

  IntVec lanes_{};
  const NearestParams& p_;
  const Op& last_;
  int depth_, capacity_;
  Tile tile_;
  Weights table_{};
  float* scores_;
  Best* best_;  // [capacity, groups]
};

}  // namespace

template <>
int64_t nearest<kIsa>(const NearestParams& params, Launch launch) {
  return launch_workers<Searcher>(params, params.rows, launch);
}

}  // namespace tx::cpu
