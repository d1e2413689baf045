// The projection's CUDA kernels. core/projection.h has the parameters of those that the CPU has too.
#pragma once

#include "core/projection.h"
#include "cuda/launch.h"

namespace tx::cuda {

// What thesis_ext/projection/starts.py does with several operations: each row's nearest anchors, and a linear guess.
// The programs are as in NearestParams, and one that is absent has no operations.
struct StartsParams {
  Program complete;  // Of a row's targets. It is for the rows that `weighted` does not take.
  Program weighted;  // Of w (targets - centre) and w. It takes the rows with a NaN, or all if there are weights.
  Program guess;     // From a row's targets to a latent. The row's first anchor lends the cells that are missing.
  int64_t rows;
  int cells, groups, dim;
  const float* targets;  // [rows, cells]
  const float* weights;  // [rows, cells], or null.
  int64_t weight_stride;
  const float *lowest, *highest;                     // [cells]: the targets are held within these; or null.
  const float* centre;                               // [cells]
  const float *complete_anchors, *weighted_anchors;  // [the program's outputs, dim]
  float* starts;                                     // [rows, groups, dim], with one more group for a guess.
};

// See thesis_ext/projection/default_prior.py.
struct DefaultPrior {
  static constexpr int kMaxSamples = 8;

  float* chosen;  // [rows, dim]: the strengths, 0 where a row keeps its answer without them; or null for no such prior.
  int enough;     // A row with so many observed cells needs none.
  const float* centres;  // [rows, dim]
  int64_t centre_stride;
  const float* spread;   // [dim]
  const float* samples;  // [sample_count, dim]: typical latents.
  int sample_count;
  float dispersion;  // 0 if the noise must be estimated.
  float noise_share, far, slack;
};

struct Answers {
  float* latents;                 // [rows, dim]
  float *distances, *objectives;  // [rows]
  int32_t* evaluations;
  Status* statuses;
};

// The answers of an earlier solve, or nulls. A row that did not fail there is not searched for again.
struct Known {
  const float* known_latents;
  const int32_t* known_evaluations;
  const Status* known_statuses;
};

// From the starts to the answers, which are NaN where a row fails. If the program is quantized, the search is in fp16
// for up to `most_approximate` evaluations, and is then checked and finished in float32. The weights need no check by
// the host: a row is invalid if that of an observed cell is negative or not finite.
template <class Solver>
struct SolveParams {
  Program program;
  Context context;
  Observations observed;
  Descent<float, Solver> descent;  // Its states are not given, but taken from the workspace.
  const float* first_latents;      // [rows, starts, dim]
  int race;                        // Evaluations after which only each row's best start goes on, or 0.
  int most_approximate;
  float approximate_precision;
  DefaultPrior default_prior;
  Known known;
  Answers answers;
  float* points;  // [rows, outputs], or null.
};

// The floats that one of an operation's buffers takes in a row, which is one site of one job.
TX_INLINE int64_t buffer_size(const Op& op) { return round_up(op.width, 4); }

int64_t packed_program_size(const Program& program);  // In floats.
int64_t pack_program(const PackParams& params, Launch launch);

// The bytes of `program.quantized`: 0 if no matrix gains from fp16, or if a search would have no room to use it.
int64_t quantized_program_size(const Program& program, int device);
int64_t half_weight_count(const Program& program);  // How many weights gain from it.
int64_t quantize_program(const Program& program, Launch launch);

// The most rows that a search's tile can have, with or without products in fp16.
int search_tile_rows(const Program& program, bool fp16, int device);

// The shared memory that one row takes. A device with less cannot run the kernel.
int64_t search_row_bytes(const Program& program);
int64_t decode_row_bytes(const Program& program);
int64_t nearest_row_bytes(const Program& program);

int64_t decode(const DecodeParams& params, Launch launch);
int64_t nearest(const NearestParams& params, Launch launch);
int64_t choose_starts(const StartsParams& params, Launch launch);

// One step of `solve`, by itself. The tests and the check on first use compare it with the CPU's kernel of that name.
template <class Solver>
int64_t search(const SearchParams<Solver>& params, Launch launch);

template <class Solver>
int64_t solve(const SolveParams<Solver>& params, Launch launch);

template <class T, class Solver>
int64_t run_phase(const PhaseParams<T, Solver>& params, Launch launch);

}  // namespace tx::cuda
