#include "bindings/projection.h"

#include <cstring>
#include <string>

#include "bindings/interruptible.h"
#include "cpu/projection.h"

namespace tx::bindings {
namespace {

template <class T, class Solver>
void bind_step(py::module_& m, const std::string& name) {
  bind_kernel(m, ("step_" + name).c_str(), cpu::step<T, Solver>);
  bind_kernel(m, ("state_size_" + name).c_str(), +[](const Solver& solver) { return solver.state_size(); });
}

// `allocate(bytes)` returns the workspace as a tensor.
template <class Params>
void bind_launch(py::module_& m, const char* name, int64_t (*kernel)(const Params&, cpu::Launch)) {
  m.def(name, [kernel](const py::dict& fields, int threads, const py::function& allocate) {
    ProjectionReader reader(fields);
    const Params params = reader.get<Params>();
    const py::object tensor = allocate(kernel(params, {threads, nullptr}));
    void* workspace;
    read(tensor.attr("data_ptr")(), workspace);
    run_interruptibly([&](cpu::Interrupt& interrupt) { kernel(params, {threads, workspace, &interrupt}); });
  });
}

}  // namespace

void bind_projection(py::module_& m) {
  bind_kernel(m, "packed_mlp_size", TX_DISPATCH(packed_mlp_size));
  bind_kernel(m, "pack_mlp", TX_DISPATCH(pack_mlp));
  bind_kernel(m, "quantize_mlp", TX_DISPATCH(quantize_mlp));
  bind_launch(m, "decode", TX_DISPATCH(decode));
  bind_launch(m, "nearest", TX_DISPATCH(nearest));
  bind_launch(m, "solve_adam", TX_DISPATCH(solve_adam));
  bind_launch(m, "solve_quasi_newton", TX_DISPATCH(solve_quasi_newton));
  bind_step<float, Adam<float>>(m, "adam_float32");
  bind_step<double, Adam<double>>(m, "adam_float64");
  bind_step<float, QuasiNewton<float>>(m, "quasi_newton_float32");
  bind_step<double, QuasiNewton<double>>(m, "quasi_newton_float64");
  m.def("same_bytes", [](uintptr_t a, uintptr_t b, size_t size) {
    return size == 0 || std::memcmp(reinterpret_cast<void*>(a), reinterpret_cast<void*>(b), size) == 0;
  });
}

}  // namespace tx::bindings
