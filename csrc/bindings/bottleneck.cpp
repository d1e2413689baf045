#include "cpu/bottleneck.h"

#include "bindings/bottleneck.h"
#include "bindings/interruptible.h"

namespace tx::bindings {
namespace {

template <class Params>
void bind_cpu(py::module_& m, const char* name, Params (*parse)(const py::dict&), int64_t (*bytes)(const Params&),
              void (*kernel)(const Params&, cpu::Interrupt&)) {
  // `allocate(bytes)` returns the workspace as a tensor.
  m.def(name, [=](const py::dict& fields, const py::function& allocate) {
    Params params = parse(fields);
    const py::object workspace = allocate(bytes(params));
    read(workspace.attr("data_ptr")(), params.workspace);
    run_interruptibly([&](cpu::Interrupt& interrupt) { kernel(params, interrupt); });
  });
}

}  // namespace

void bind_bottleneck(py::module_& m) {
  bind_cpu(m, "bottleneck_loss", read_bottleneck_loss, TX_DISPATCH(bottleneck_loss_bytes),
           TX_DISPATCH(bottleneck_loss));
  bind_cpu(m, "bottleneck_predict", read_bottleneck_predict, TX_DISPATCH(bottleneck_predict_bytes),
           TX_DISPATCH(bottleneck_predict));
}

}  // namespace tx::bindings
