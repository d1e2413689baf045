// The compiled module. Bindings convert arguments and release the GIL; they hold no logic.
#include "bindings/fields.h"
#include "bindings/projection.h"
#include "cpu/isa.h"
#include "cpu/threads.h"

namespace tx::bindings {

void bind_bottleneck(py::module_& m);

void bind_runtime(py::module_& m) {
  m.attr("compiler") = TX_COMPILER;
  m.attr("isa") = cpu::isa_name(cpu::active_isa());
  py::list supported;
  for (const cpu::Isa isa : {cpu::Isa::baseline, cpu::Isa::avx2, cpu::Isa::avx512}) {
    if (cpu::is_supported(isa)) supported.append(cpu::isa_name(isa));
  }
  m.attr("supported_isas") = supported;
  m.def("set_parallel_for",
        [](uintptr_t address) { cpu::set_parallel_for(reinterpret_cast<cpu::ParallelFor>(address)); });
}

}  // namespace tx::bindings

PYBIND11_MODULE(_native, m) {
  tx::bindings::bind_runtime(m);
  tx::bindings::bind_bottleneck(m);
  tx::bindings::bind_projection(m);
}
