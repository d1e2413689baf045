#include "bindings/projection.h"

#include <string>

#include "cuda/projection.h"

namespace tx::bindings {
namespace {

template <class Params>
Params read_as(const py::dict& fields) {
  return ProjectionReader(fields).get<Params>();
}

cuda::StartsParams read_starts(const py::dict& fields) {
  const auto program = [&](const char* name) {
    return fields[name].is_none() ? Program{} : read_as<Program>(fields[name].cast<py::dict>());
  };
  cuda::StartsParams params{};
  params.complete = program("complete"), params.weighted = program("weighted"), params.guess = program("guess");
  TX_FIELD(rows), TX_FIELD(cells), TX_FIELD(groups), TX_FIELD(dim);
  TX_FIELD(targets), TX_FIELD(weights), TX_FIELD(weight_stride), TX_FIELD(lowest), TX_FIELD(highest);
  TX_FIELD(centre), TX_FIELD(complete_anchors), TX_FIELD(weighted_anchors), TX_FIELD(starts);
  return params;
}

void fill(const py::dict& fields, cuda::DefaultPrior& params) {
  TX_FIELD(chosen);
  if (!params.chosen) return;
  TX_FIELD(enough), TX_FIELD(centres), TX_FIELD(centre_stride), TX_FIELD(spread);
  TX_FIELD(samples), TX_FIELD(sample_count), TX_FIELD(dispersion);
  TX_FIELD(noise_share), TX_FIELD(far), TX_FIELD(slack);
}

void fill(const py::dict& fields, cuda::Known& params) {
  TX_FIELD(known_latents), TX_FIELD(known_evaluations), TX_FIELD(known_statuses);
}

void fill(const py::dict& fields, cuda::Answers& params) {
  TX_FIELD(latents), TX_FIELD(distances), TX_FIELD(objectives), TX_FIELD(evaluations), TX_FIELD(statuses);
}

template <class Solver>
cuda::SolveParams<Solver> read_solve(const py::dict& fields) {
  cuda::SolveParams<Solver> params{};
  params.program = read_as<Program>(fields), params.context = read_as<Context>(fields);
  params.observed = read_as<Observations>(fields), params.descent = read_as<Descent<float, Solver>>(fields);
  TX_FIELD(first_latents), TX_FIELD(race), TX_FIELD(most_approximate), TX_FIELD(approximate_precision);
  TX_FIELD(points);
  fill(fields, params.default_prior), fill(fields, params.known), fill(fields, params.answers);
  return params;
}

// As `bind_kernel`, for the parameters that only this device has.
template <class Params>
void bind_own(py::module_& m, const char* name, Params (*read)(const py::dict&),
              int64_t (*kernel)(const Params&, cuda::Launch)) {
  m.def(name, [=](const py::dict& fields, cuda::Launch launch) {
    const Params params = read(fields);
    const py::gil_scoped_release unlocked;
    return kernel(params, launch);
  });
}

template <template <class> class Solver>
void bind_solver(py::module_& m, const std::string& name) {
  bind_kernel(m, ("search_" + name).c_str(), cuda::search<Solver<float>>);
  bind_own(m, ("solve_" + name).c_str(), read_solve<Solver<float>>, cuda::solve<Solver<float>>);
  bind_kernel(m, ("phase_" + name + "_float32").c_str(), cuda::run_phase<float, Solver<float>>);
  bind_kernel(m, ("phase_" + name + "_float64").c_str(), cuda::run_phase<double, Solver<double>>);
}

}  // namespace

void bind_cuda_projection(py::module_& m) {
  bind_planner(m, cuda::buffer_size, /*output_slopes=*/false);
  bind_kernel(m, "packed_program_size", cuda::packed_program_size);
  bind_kernel(m, "pack_program", cuda::pack_program);
  bind_kernel(m, "quantized_program_size", cuda::quantized_program_size);
  bind_kernel(m, "half_weight_count", cuda::half_weight_count);
  bind_kernel(m, "quantize_program", cuda::quantize_program);
  bind_kernel(m, "search_tile_rows", cuda::search_tile_rows);
  bind_kernel(m, "search_row_bytes", cuda::search_row_bytes);
  bind_kernel(m, "decode_row_bytes", cuda::decode_row_bytes);
  bind_kernel(m, "nearest_row_bytes", cuda::nearest_row_bytes);
  bind_kernel(m, "decode", cuda::decode);
  bind_kernel(m, "nearest", cuda::nearest);
  bind_own(m, "choose_starts", read_starts, cuda::choose_starts);
  bind_solver<Adam>(m, "adam");
  bind_solver<QuasiNewton>(m, "quasi_newton");
}

}  // namespace tx::bindings
