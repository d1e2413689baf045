// Parameters of the projection's operations, for every device. Arrays are contiguous and row-major.
#pragma once

#include "core/activations.h"
#include "core/adam.h"
#include "core/quasi_newton.h"

namespace tx {

struct Layer {
  int inputs, outputs;
  Activation activation;
  float parameter;
};

struct Mlp {
  int depth;
  const Layer* layers;  // [depth], in host memory.
  float* packed;        // The weights and biases, in the layout of the device's `pack_mlp`.
  bool backward;        // Whether `packed` also holds what a backward pass needs.
  void* quantized;      // Large matrices in 16-bit integers, which the CPU then uses in place of `packed`'s; or null.
};

struct PackParams {
  Mlp mlp;
  const float* const* weights;  // [depth], in host memory, of [outputs, inputs]
  const float* const* biases;   // [depth], in host memory, of [outputs]
};

// points = f(latents), and their squared distances from the targets.
struct DecodeParams {
  Mlp mlp;
  int64_t rows;
  const float* latents;  // [rows, inputs]
  const float* targets;  // [rows, outputs], NaN where not observed; or null.
  float* points;         // [rows, outputs]
  float* squares;        // [rows]; written if there are targets.
};

// The smallest of f(query) in each of `groups` equal runs of outputs: the search for the nearest anchors.
struct NearestParams {
  Mlp mlp;  // Its last layer has no activation.
  int64_t rows;
  int groups;
  const float* queries;  // [rows, inputs]
  int64_t* indices;      // [rows, groups], among all outputs. Ties go to the first.
};

template <class T>
struct Results {
  T* values;             // (|x - f(t)|^2 + prior |t|^2) / 2 at the answer.
  int32_t* evaluations;  // Each is one forward and one backward pass.
  Status* statuses;

  TX_INLINE void write(int64_t job, const Outcome<T>& outcome) const {
    values[job] = outcome.value;
    evaluations[job] = outcome.evaluations;
    statuses[job] = outcome.status;
  }
};

// A whole solve from each of `starts_per_row` starts for each row.
template <class Solver>
struct SolveParams {
  Mlp mlp;
  Solver solver;
  int64_t rows;
  int starts_per_row;
  const float* targets;    // [rows, outputs], NaN where not observed.
  const float* starts;     // [rows, starts_per_row, dim]
  float* latents;          // [rows, starts_per_row, dim]
  Results<float> results;  // [rows, starts_per_row]
};

// One step of the listed jobs, for decoders that autograd evaluates. With no gradients it begins them instead.
template <class T, class Solver>
struct StepParams {
  Solver solver;
  int64_t count, total;
  const int64_t* jobs;    // [count], distinct.
  const T* trial_values;  // [count]: |x - f(t)|^2 / 2, or to begin, |x|^2 / 2.
  T* gradients;           // [count, dim], overwritten; or null.
  T* states;              // [total, solver.state_size()]; to begin, each starts with its first latent.
  Results<T> results;     // [total]

  // Jobs that have stopped are left as they are.
  template <class Team>
  TX_INLINE void run(const Team& team, int64_t i) const {
    const int64_t job = jobs[i];
    if (job < 0 || job >= total) return;
    T* state = states + job * solver.state_size();
    if (!gradients) return solver.begin(team, state, state, trial_values[i]);
    if (results.statuses[job] != Status::kRunning) return;
    const Outcome<T> outcome = solver.advance(team, state, trial_values[i], gradients + i * solver.latent.dim);
    team.each(1, [&](int) { results.write(job, outcome); });
  }
};

}  // namespace tx
