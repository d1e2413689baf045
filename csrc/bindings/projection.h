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
    for (const auto& [in, out, kind, parameter] :
         fields["layers"].cast<std::vector<std::tuple<int, int, int, float>>>()) {
      layers_.push_back({in, out, static_cast<Activation>(kind), parameter});
    }
    params.depth = static_cast<int>(layers_.size());
    params.layers = layers_.data();
    TX_FIELD(packed), TX_FIELD(backward);
    if (fields.contains("quantized")) TX_FIELD(quantized);
  }

  void fill(PackParams& params) {
    fill(params.mlp);
    for (const py::handle weight : fields["weights"]) read(weight, weights_.emplace_back());
    for (const py::handle bias : fields["biases"]) read(bias, biases_.emplace_back());
    params.weights = weights_.data();
    params.biases = biases_.data();
  }

  void fill(DecodeParams& params) {
    fill(params.mlp);
    TX_FIELD(rows), TX_FIELD(latents), TX_FIELD(targets), TX_FIELD(points), TX_FIELD(squares);
  }

  void fill(NearestParams& params) {
    fill(params.mlp);
    TX_FIELD(rows), TX_FIELD(groups), TX_FIELD(queries), TX_FIELD(indices);
  }

  template <class T>
  void fill(Latent<T>& params) {
    TX_FIELD(dim), TX_FIELD(prior), TX_FIELD(bounds);
  }

  template <class T>
  void fill(Adam<T>& params) {
    fill(params.latent);
    TX_FIELD(steps), TX_FIELD(schedule);
  }

  template <class T>
  void fill(QuasiNewton<T>& params) {
    fill(params.latent);
    TX_FIELD(max_evaluations), TX_FIELD(tolerance), TX_FIELD(metric), TX_FIELD(dense_metric);
  }

  template <class T>
  void fill(Results<T>& params) {
    TX_FIELD(values), TX_FIELD(evaluations), TX_FIELD(statuses);
  }

  template <class Solver>
  void fill(SolveParams<Solver>& params) {
    fill(params.mlp), fill(params.solver), fill(params.results);
    TX_FIELD(rows), TX_FIELD(starts_per_row), TX_FIELD(targets), TX_FIELD(starts), TX_FIELD(latents);
  }

  template <class T, class Solver>
  void fill(StepParams<T, Solver>& params) {
    fill(params.solver), fill(params.results);
    TX_FIELD(count), TX_FIELD(total), TX_FIELD(jobs), TX_FIELD(trial_values), TX_FIELD(gradients), TX_FIELD(states);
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
