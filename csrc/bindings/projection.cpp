#include "bindings/projection.h"

#include <cstring>
#include <memory>
#include <string>

#include "bindings/interruptible.h"
#include "cpu/projection.h"

namespace tx::bindings {
namespace {

template <class T, class Solver>
void bind_phases(py::module_& m, const std::string& name) {
  bind_kernel(m, ("phase_" + name).c_str(), cpu::run_phase<T, Solver>);
  bind_kernel(
      m, ("state_size_" + name).c_str(),
      +[](const Solver& solver) { return Descent<T, Solver>::kHeader + solver.state_size(); });
}

// The workspace is allocated here, since a call back into torch would cost as much as a small kernel.
template <class Params>
void bind_launch(py::module_& m, const char* name, int64_t (*kernel)(const Params&, cpu::Launch)) {
  m.def(name, [kernel](const py::dict& fields, int threads) {
    struct alignas(64) Line {
      char bytes[64];
    };
    ProjectionReader reader(fields);
    const Params params = reader.get<Params>();
    const std::unique_ptr<Line[]> workspace(new Line[kernel(params, {threads, nullptr}) / sizeof(Line) + 1]);
    run_interruptibly([&](cpu::Interrupt& interrupt) { kernel(params, {threads, workspace.get(), &interrupt}); });
  });
}

}  // namespace

void bind_projection(py::module_& m) {
  bind_planner(m, [](const Op& op) { return cpu::buffer_size(op); });
  bind_kernel(m, "packed_program_size", TX_DISPATCH(packed_program_size));
  bind_kernel(m, "pack_program", TX_DISPATCH(pack_program));
  bind_kernel(m, "quantize_program", TX_DISPATCH(quantize_program));
  bind_launch(m, "decode", TX_DISPATCH(decode));
  bind_launch(m, "nearest", TX_DISPATCH(nearest));
  bind_launch(m, "search_adam", TX_DISPATCH(search_adam));
  bind_launch(m, "search_quasi_newton", TX_DISPATCH(search_quasi_newton));
  bind_phases<float, Adam<float>>(m, "adam_float32");
  bind_phases<double, Adam<double>>(m, "adam_float64");
  bind_phases<float, QuasiNewton<float>>(m, "quasi_newton_float32");
  bind_phases<double, QuasiNewton<double>>(m, "quasi_newton_float64");
  m.def("same_bytes", [](uintptr_t a, uintptr_t b, size_t size) {
    return size == 0 || std::memcmp(reinterpret_cast<void*>(a), reinterpret_cast<void*>(b), size) == 0;
  });
}

}  // namespace tx::bindings
