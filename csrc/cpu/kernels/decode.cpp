#include "cpu/comparison.h"
#include "cpu/workers.h"

namespace tx::cpu {
namespace {

class Decoder {
 public:
  Decoder(const DecodeParams& params, Share share, Arena& arena)
      : p_(params),
        capacity_(share.capacity),
        inputs_(params.program.inputs()),
        outputs_(params.program.outputs()),
        tile_(params.program, params.program.count, share, arena),
        compare_(params.observed, outputs_, arena) {}

  void run(Jobs jobs) {
    for (int64_t first; (first = jobs.take(capacity_)) < p_.rows && !jobs.are_cancelled();) {
      const int rows = static_cast<int>(lesser<int64_t>(capacity_, p_.rows - first));
      for (int r = 0; r < rows; ++r) tile_.load(r, p_.latents + (first + r) * inputs_, p_.context.of_row(first + r));
      tile_.forward(rows, false);
      for (int r = 0; r < rows; ++r) {
        copy(p_.points + (first + r) * outputs_, tile_.output(r), outputs_);
        if (p_.observed.targets) measure(first + r, tile_.output(r));
      }
    }
  }

 private:
  void measure(int64_t row, float* predictions) const {
    const RowLoss<float> loss = compare_(row, predictions);
    p_.distances[row] = Math<float>::sqrt(loss.squares);
    p_.objectives[row] = loss.value + p_.prior.of_row(row).value(SoloTeam{}, inputs_, p_.latents + row * inputs_);
  }

  const DecodeParams& p_;
  int capacity_, inputs_, outputs_;
  Tile tile_;
  Comparison compare_;
};

}  // namespace

template <>
int64_t decode<kIsa>(const DecodeParams& params, Launch launch) {
  return launch_workers<Decoder>(params, params.rows, launch);
}

}  // namespace tx::cpu
