#include "bindings/projection.h"

#include <string>

#include "cuda/projection.h"

namespace tx::bindings {
namespace {

template <template <class> class Solver>
void bind_solver(py::module_& m, const std::string& name) {
  bind_kernel(m, ("search_" + name).c_str(), cuda::search<Solver<float>>);
  bind_kernel(m, ("phase_" + name + "_float32").c_str(), cuda::run_phase<float, Solver<float>>);
  bind_kernel(m, ("phase_" + name + "_float64").c_str(), cuda::run_phase<double, Solver<double>>);
}

}  // namespace

void bind_cuda_projection(py::module_& m) {
  bind_planner(m, cuda::buffer_size, /*output_slopes=*/false);
  bind_kernel(m, "packed_program_size", cuda::packed_program_size);
  bind_kernel(m, "pack_program", cuda::pack_program);
  bind_kernel(m, "search_row_bytes", cuda::search_row_bytes);
  bind_kernel(m, "decode_row_bytes", cuda::decode_row_bytes);
  bind_kernel(m, "nearest_row_bytes", cuda::nearest_row_bytes);
  bind_kernel(m, "decode", cuda::decode);
  bind_kernel(m, "nearest", cuda::nearest);
  bind_solver<Adam>(m, "adam");
  bind_solver<QuasiNewton>(m, "quasi_newton");
}

}  // namespace tx::bindings
