// Filling a parameter struct from a Python dict of numbers. Pointers arrive as integers, 0 standing for null.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <type_traits>

namespace tx::bindings {

namespace py = pybind11;

template <class T>
void read(py::handle value, T& field) {
  if constexpr (std::is_pointer_v<T>) {
    field = reinterpret_cast<T>(value.cast<uintptr_t>());
  } else if constexpr (std::is_enum_v<T>) {
    field = static_cast<T>(value.cast<std::underlying_type_t<T>>());
  } else {
    field = value.cast<T>();
  }
}

}  // namespace tx::bindings

// Sets `params.name` to `fields["name"]`; both must be in scope. Making the key afresh would cost more than the lookup.
#define TX_FIELD(name)                                                     \
  [&] {                                                                    \
    static const pybind11::handle key = PyUnicode_InternFromString(#name); \
    ::tx::bindings::read(fields[key], params.name);                        \
  }()
