// Parameters of the projection's operations, for every device. Arrays are contiguous and row-major.
#pragma once

#include "core/adam.h"
#include "core/descent.h"
#include "core/loss.h"
#include "core/program.h"
#include "core/quasi_newton.h"

namespace tx {

struct PackParams {
  Program program;
  // [count] each, in host memory, of arrays that are null where an operation has none.
  const float* const* weights;
  const float* const* biases;
  const int32_t* const* blocks;  // [2, entries]: for each term of a kSparse, the block that it adds to, and its source.
};

// points = f(latents), and how well they fit if there are targets.
struct DecodeParams {
  Program program;
  Context context;
  Observations observed;  // Its targets may be null.
  Prior<float> prior;
  int64_t rows;
  const float* latents;  // [rows, inputs]
  float* points;         // [rows, outputs]
  float* distances;      // [rows]
  float* objectives;     // [rows]
};

// The smallest of f(query) in each of `groups` equal runs of outputs: the search for the nearest anchors.
struct NearestParams {
  Program program;  // Of one site. It ends in a bare kDense on the value before it.
  int64_t rows;
  int groups;
  const float* queries;  // [rows, inputs]
  int64_t* indices;      // [rows, groups], among all outputs. Ties go to the first.
};

// Advances every running job of a descent until it stops, or pauses at `until` evaluations.
template <class Solver>
struct SearchParams {
  Program program;
  Context context;
  Observations observed;
  Descent<float, Solver> descent;
  int until;
  int64_t running;  // How many jobs to expect. It only sizes the tiles.
};

}  // namespace tx
