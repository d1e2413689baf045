// Reading the projection's parameter structs from Python, for the bindings of every device.
#pragma once

#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "bindings/fields.h"
#include "core/projection.h"

namespace tx::bindings {

// Owns the host arrays that the parameter structs point to.
class ProjectionReader {
 public:
  explicit ProjectionReader(const py::dict& fields) : fields(fields) {}

  template <class Params>
  Params get() {
    Params params{};
    fill(params);
    return params;
  }

 private:
  void fill(Mlp& params) {
    for (const auto& [in, out, kind, parameter, diagonal] :
         fields["layers"].cast<std::vector<std::tuple<int, int, int, float, bool>>>()) {
      layers_.push_back({in, out, static_cast<Activation>(kind), parameter, diagonal});
    }
    params.depth = static_cast<int>(layers_.size());
    params.layers = layers_.data();
    TX_FIELD(packed), TX_FIELD(backward), TX_FIELD(quantized);
  }

  void fill(PackParams& params) {
    fill(params.mlp);
    for (const py::handle weight : fields["weights"]) read(weight, weights_.emplace_back());
    for (const py::handle bias : fields["biases"]) read(bias, biases_.emplace_back());
    params.weights = weights_.data();
    params.biases = biases_.data();
  }

  void fill(Loss& params) { TX_FIELD(kind), TX_FIELD(delta); }

  void fill(Observations& params) {
    fill(params.loss);
    TX_FIELD(targets), TX_FIELD(weights), TX_FIELD(weight_stride);
    TX_FIELD(operators), TX_FIELD(operator_stride), TX_FIELD(cells);
  }

  template <class T>
  void fill(Prior<T>& params) {
    TX_FIELD(strengths), TX_FIELD(means), TX_FIELD(strength_stride), TX_FIELD(mean_stride);
  }

  void fill(DecodeParams& params) {
    fill(params.mlp);
    TX_FIELD(rows), TX_FIELD(latents), TX_FIELD(points);
    if (!fields.contains("targets")) return;
    fill(params.observed), fill(params.prior);
    TX_FIELD(distances), TX_FIELD(objectives);
  }

  void fill(NearestParams& params) {
    fill(params.mlp);
    TX_FIELD(rows), TX_FIELD(groups), TX_FIELD(queries), TX_FIELD(indices);
  }

  template <class T>
  void fill(Box<T>& params) {
    TX_FIELD(dim), TX_FIELD(bounds);
  }

  template <class T>
  void fill(Adam<T>& params) {
    fill(params.box);
    TX_FIELD(non_negative), TX_FIELD(steps), TX_FIELD(schedule);
  }

  template <class T>
  void fill(QuasiNewton<T>& params) {
    fill(params.box);
    TX_FIELD(non_negative), TX_FIELD(max_evaluations), TX_FIELD(tolerance), TX_FIELD(precision);
    TX_FIELD(close_fit), TX_FIELD(preconditioner);
  }

  template <class T, class Solver>
  void fill(Descent<T, Solver>& params) {
    fill(params.solver), fill(params.prior);
    TX_FIELD(rows), TX_FIELD(starts), TX_FIELD(states);
  }

  template <class Solver>
  void fill(SearchParams<Solver>& params) {
    fill(params.mlp), fill(params.observed), fill(params.descent);
    TX_FIELD(until), TX_FIELD(running);
  }

  template <class T, class Solver>
  void fill(PhaseParams<T, Solver>& params) {
    fill(params.descent);
    TX_FIELD(phase), TX_FIELD(count);
    switch (params.phase) {
      case Phase::kBegin:
        return TX_FIELD(first_latents);
      case Phase::kStep:
        return TX_FIELD(jobs), TX_FIELD(values), TX_FIELD(sensitivities), TX_FIELD(gradients), TX_FIELD(until);
      case Phase::kKeepBest:
        return TX_FIELD(latents), TX_FIELD(evaluations), TX_FIELD(statuses);
      case Phase::kRecheck:
        return TX_FIELD(objectives);
    }
  }

  const py::dict& fields;
  std::vector<Layer> layers_;
  std::vector<const float*> weights_, biases_;
};

// Binds `kernel(params, extra...)` as `name(fields, extra...)`, which runs without the GIL.
template <class Result, class Params, class... Extra>
void bind_kernel(py::module_& m, const char* name, Result (*kernel)(const Params&, Extra...)) {
  m.def(name, [kernel](const py::dict& fields, Extra... extra) {
    ProjectionReader reader(fields);
    const Params params = reader.get<Params>();
    const py::gil_scoped_release unlocked;
    return kernel(params, extra...);
  });
}

void bind_projection(py::module_& m);

}  // namespace tx::bindings
