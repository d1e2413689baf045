// The causal information bottleneck on the CPU. Each operation needs a workspace of the size that its twin returns.
#pragma once

#include "core/bottleneck.h"
#include "cpu/interrupt.h"
#include "cpu/isa.h"

namespace tx::cpu {

template <Isa>
int64_t bottleneck_loss_bytes(const BottleneckLossParams& params);

// The results are bitwise the same for the same `params.threads`.
template <Isa>
void bottleneck_loss(const BottleneckLossParams& params, Interrupt& interrupt);

template <Isa>
int64_t bottleneck_predict_bytes(const BottleneckPredictParams& params);

// A sequence's results depend neither on its batch, nor on the threads, nor on how its steps are split among calls.
template <Isa>
void bottleneck_predict(const BottleneckPredictParams& params, Interrupt& interrupt);

}  // namespace tx::cpu
