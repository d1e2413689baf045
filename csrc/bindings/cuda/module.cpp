// The compiled module of the CUDA kernels. It is apart from the CPU's, so only users of a GPU load the CUDA runtime.
#include "bindings/fields.h"
#include "cuda/launch.h"

namespace tx::bindings {

void bind_cuda_projection(py::module_& m);

void bind_cuda_bottleneck(py::module_& m);

void bind_cuda_runtime(py::module_& m) {
  m.attr("toolkit") = TX_CUDA_TOOLKIT;
  m.attr("architectures") = TX_CUDA_ARCHITECTURES;
  py::class_<cuda::Launch>(m, "Launch", py::module_local())
      .def(py::init([](int device, uintptr_t stream, uintptr_t workspace) {
        return cuda::Launch{device, reinterpret_cast<void*>(stream), reinterpret_cast<void*>(workspace)};
      }));
  m.def("probe", cuda::probe);
  m.def("shared_bytes", [](int device) { return cuda::limits(device).shared_bytes; });
}

}  // namespace tx::bindings

PYBIND11_MODULE(_cuda, m) {
  tx::bindings::bind_cuda_runtime(m);
  tx::bindings::bind_cuda_bottleneck(m);
  tx::bindings::bind_cuda_projection(m);
}
