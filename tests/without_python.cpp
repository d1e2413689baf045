// Checks the projection's CPU kernels against plain loops, for a platform that is emulated and so has no Python.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "core/slots.h"
#include "cpu/projection.h"

namespace {

using namespace tx;

constexpr int kRows = 23, kDim = 5, kHidden = 203, kOutputs = 171;

struct Layer {
  int inputs, outputs;
  Activation activation;
};
const Layer kLayers[] = {{kDim, kHidden, Activation::kTanh}, {kHidden, kOutputs, Activation::kSigmoid}};

Op make_op(OpKind kind, int width, int input, Activation activation) {
  return {kind, 1, width, input, -1, -1, activation, 0, 0, 0, 0, 0, 0, {}};
}

struct alignas(64) Line {
  char bytes[64];
};

std::vector<Line> memory(int64_t bytes) { return std::vector<Line>(bytes / sizeof(Line) + 1); }

template <class Params>
void run(int64_t (*kernel)(const Params&, cpu::Launch), const Params& params) {
  kernel(params, {1, memory(kernel(params, {1, nullptr})).data()});
}

std::vector<float> normal(int count, float deviation) {
  static std::mt19937 generator;
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>(0, deviation)(generator);
  return values;
}

std::vector<float> apply(const Layer& layer, const std::vector<float>& weight, const std::vector<float>& bias,
                         const std::vector<float>& inputs) {
  std::vector<float> outputs;
  for (int row = 0; row < kRows; ++row) {
    for (int j = 0; j < layer.outputs; ++j) {
      double sum = bias[j];
      for (int k = 0; k < layer.inputs; ++k) sum += weight[j * layer.inputs + k] * inputs[row * layer.inputs + k];
      outputs.push_back(layer.activation == Activation::kTanh ? std::tanh(sum) : 1 / (1 + std::exp(-sum)));
    }
  }
  return outputs;
}

bool agree(const char* name, const std::vector<float>& found, const std::vector<float>& expected, float tolerance) {
  size_t wrong = 0;
  for (size_t i = 0; i < found.size(); ++i) wrong += !(std::abs(found[i] - expected[i]) <= tolerance);
  std::printf("%s: %zu of %zu numbers are wrong\n", name, wrong, found.size());
  return wrong == 0;
}

}  // namespace

int main() {
  const auto w0 = normal(kHidden * kDim, 0.4f), b0 = normal(kHidden, 0.3f), latents = normal(kRows * kDim, 0.5f);
  const auto w1 = normal(kOutputs * kHidden, 0.1f), b1 = normal(kOutputs, 0.3f), starts = normal(kRows * kDim, 0.1f);
  const auto targets = apply(kLayers[1], w1, b1, apply(kLayers[0], w0, b0, latents));

  std::vector<Op> ops{make_op(OpKind::kLatent, kDim, -1, Activation::kIdentity)};
  for (int l = 0; l < 2; ++l) ops.push_back(make_op(OpKind::kDense, kLayers[l].outputs, l, kLayers[l].activation));
  plan_slots(ops, true, true, [](const Op& op) { return cpu::buffer_size(op); });
  Program program{3, ops.data(), true, nullptr, nullptr};
  auto packed = memory(sizeof(float) * TX_DISPATCH(packed_program_size)(program));
  program.packed = reinterpret_cast<float*>(packed.data());
  const float *weights[] = {nullptr, w0.data(), w1.data()}, *biases[] = {nullptr, b0.data(), b1.data()};
  TX_DISPATCH(pack_program)({program, weights, biases, nullptr}, 1);

  std::vector<float> points(targets.size()), found(latents.size());
  run(TX_DISPATCH(decode), {program, {}, {}, {}, kRows, latents.data(), points.data(), nullptr, nullptr});

  const auto solve = [&](float precision) {
    PhaseParams<float, QuasiNewton<float>> phase{};
    phase.descent = {{{kDim, nullptr}, true, 200, 1e-6f, 0.1f, precision, nullptr}, {}, kRows, 1, nullptr};
    std::vector<float> states(kRows * phase.descent.state_size());
    std::vector<int32_t> evaluations(kRows);
    std::vector<Status> statuses(kRows);
    phase.descent.states = states.data(), phase.count = kRows, phase.first_latents = starts.data();
    phase.latents = found.data(), phase.evaluations = evaluations.data(), phase.statuses = statuses.data();
    cpu::run_phase(phase, 1);
    run(TX_DISPATCH(search_quasi_newton),
        {program, {}, {{}, targets.data(), nullptr, 0, nullptr, 0, 0}, phase.descent, 200, kRows});
    phase.phase = Phase::kKeepBest;
    cpu::run_phase(phase, 1);
  };
  solve(kEpsilon<float>);
  const bool exact = agree("decode", points, targets, 1e-5f) && agree("solve", found, latents, 1e-3f);

  auto quantized = memory(TX_DISPATCH(quantize_program)(program));
  program.quantized = quantized.data();
  TX_DISPATCH(quantize_program)(program);
  solve(1e-5f);
  return exact && agree("solve in integers", found, latents, 1e-2f) ? 0 : 1;
}
