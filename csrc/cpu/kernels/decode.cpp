#include "cpu/mlp.h"

namespace tx::cpu {
namespace {

class Decoder {
 public:
  Decoder(const DecodeParams& params, int capacity, Arena& arena)
      : p_(params),
        capacity_(capacity),
        inputs_(params.mlp.layers[0].inputs),
        outputs_(params.mlp.layers[params.mlp.depth - 1].outputs),
        tile_(params.mlp, params.mlp.depth, capacity, false, arena),
        target_(arena.take(padded(outputs_))) {}

  void run(Jobs jobs) {
    for (int64_t first; (first = jobs.take(capacity_)) < p_.rows && !jobs.are_cancelled();) {
      const int rows = static_cast<int>(lesser<int64_t>(capacity_, p_.rows - first));
      for (int r = 0; r < rows; ++r) copy(tile_.input(r), p_.latents + (first + r) * inputs_, inputs_);
      tile_.forward(rows);
      for (int r = 0; r < rows; ++r) {
        copy(p_.points + (first + r) * outputs_, tile_.output(r), outputs_);
        if (!p_.targets) continue;
        pad_target(target_, p_.targets + (first + r) * outputs_, outputs_);
        p_.squares[first + r] = subtract_target(tile_.output(r), target_, outputs_);
      }
    }
  }

 private:
  const DecodeParams& p_;
  int capacity_, inputs_, outputs_;
  MlpTile tile_;
  float* target_;
};

}  // namespace

template <>
int64_t decode<kIsa>(const DecodeParams& params, Launch launch) {
  return launch_workers<Decoder>(params, params.rows, launch);
}

}  // namespace tx::cpu
