#include "cuda/bottleneck.h"

#include "bindings/bottleneck.h"

namespace tx::bindings {

void bind_cuda_bottleneck(py::module_& m) {
  m.def("bottleneck_fits", [](const py::dict& fields, int device) {
    return cuda::bottleneck_fits(read_bottleneck_model(fields), device);
  });
  m.def("bottleneck_loss", [](const py::dict& fields, cuda::Launch launch) {
    return cuda::bottleneck_loss(read_bottleneck_loss(fields), launch);
  });
  m.def("bottleneck_predict", [](const py::dict& fields, cuda::Launch launch) {
    return cuda::bottleneck_predict(read_bottleneck_predict(fields), launch);
  });
}

}  // namespace tx::bindings
