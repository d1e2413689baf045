// Running a CPU kernel without the GIL, while Python's signal handlers still get their turn.
#pragma once

#include <pybind11/pybind11.h>

#include "cpu/interrupt.h"

namespace tx::bindings {

// Calls `kernel(interrupt)`. If a handler raises, as Ctrl-C's does, the kernel stops and so does the caller.
template <class Kernel>
void run_interruptibly(Kernel kernel) {
  cpu::Interrupt interrupt([] {
    pybind11::gil_scoped_acquire gil;
    return PyErr_CheckSignals() != 0;
  });
  {
    pybind11::gil_scoped_release no_gil;
    kernel(interrupt);
  }
  if (interrupt.stopped()) throw pybind11::error_already_set();
}

}  // namespace tx::bindings
