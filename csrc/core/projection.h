// Parameters of the projection's operations, for every device. Arrays are contiguous and row-major.
#pragma once

#include "core/activations.h"
#include "core/adam.h"
#include "core/descent.h"
#include "core/loss.h"
#include "core/quasi_newton.h"

namespace tx {

struct Layer {
  int inputs, outputs;
  Activation activation;
  float parameter;
  bool diagonal;  // Whether its weights are one number for each unit, and not a matrix.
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
  const float* const* weights;  // [depth], in host memory, of [outputs, inputs], or [outputs] if diagonal
  const float* const* biases;   // [depth], in host memory, of [outputs]
};

// points = f(latents), and how well they fit if there are targets.
struct DecodeParams {
  Mlp mlp;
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
  Mlp mlp;  // Its last layer has no activation.
  int64_t rows;
  int groups;
  const float* queries;  // [rows, inputs]
  int64_t* indices;      // [rows, groups], among all outputs. Ties go to the first.
};

// Advances every running job of a descent until it stops, or pauses at `until` evaluations.
template <class Solver>
struct SearchParams {
  Mlp mlp;
  Observations observed;
  Descent<float, Solver> descent;
  int until;
  int64_t running;  // How many jobs to expect. It only sizes the tiles.
};

}  // namespace tx
