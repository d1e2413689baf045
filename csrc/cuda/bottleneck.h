// The causal information bottleneck on a GPU.
#pragma once

#include "core/bottleneck.h"
#include "cuda/launch.h"

namespace tx::cuda {

// Whether each LSTM has one layer, and a block's shared memory can hold a few steps. Only the sizes are read.
bool bottleneck_fits(const BottleneckModel& model, int device);

// The results are bitwise the same from run to run on one kind of GPU.
int64_t bottleneck_loss(const BottleneckLossParams& params, Launch launch);

// A sequence's results depend neither on its batch nor on how its steps are split among calls.
int64_t bottleneck_predict(const BottleneckPredictParams& params, Launch launch);

}  // namespace tx::cuda
