// Running a CPU kernel without the GIL, while Python's signal handlers still get their turn.
#pragma once

#include <pybind11/pybind11.h>

#include "cpu/interrupt.h"

namespace tx::bindings {

// Calls `kernel(params, interrupt)`. If a handler raises, as Ctrl-C's does, the kernel stops and so does the caller.
template <class Params>
void run_interruptibly(void (*kernel)(const Params&, cpu::Interrupt&), const Params& params) {
  cpu::Interrupt interrupt([] {
    pybind11::gil_scoped_acquire gil;
    return PyErr_CheckSignals() != 0;
  });
  {
    pybind11::gil_scoped_release no_gil;
    kernel(params, interrupt);
  }
  if (interrupt.stopped()) throw pybind11::error_already_set();
}

}  // namespace tx::bindings
