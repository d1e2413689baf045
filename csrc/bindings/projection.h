// Reading the projection's parameter structs from Python, for the bindings of every device.
#pragma once

#include <pybind11/stl.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "bindings/fields.h"
#include "core/projection.h"
#include "core/slots.h"

namespace tx::bindings {

// A module that is older than the Python beside it would take a new member for another, and give wrong answers.
template <class Enum>
void require_compiled(const char* what, Enum member) {
  if (member < Enum::kCount) return;
  throw std::runtime_error(std::string("the kernels were built without this ") + what + "; run `make install`");
}

// Owns the host arrays that the parameter structs point to.
class ProjectionReader {
 public:
  explicit ProjectionReader(const py::dict& fields) : fields(fields) {}

  template <class Params>
  Params get() {
    Params params{};
    fill(params);
    return params;
  }

 private:
  void fill(Program& params) {
    const auto ops = fields["ops"].cast<py::bytes>();  // From `plan_program`. The fields keep them alive.
    params.count = static_cast<int>(PyBytes_GET_SIZE(ops.ptr()) / sizeof(Op));
    params.ops = reinterpret_cast<const Op*>(PyBytes_AS_STRING(ops.ptr()));
    TX_FIELD(packed), TX_FIELD(backward), TX_FIELD(quantized);
  }

  void fill(Context& params) { TX_FIELD(contexts), TX_FIELD(context_stride); }

  void fill(PackParams& params) {
    fill(params.program);
    for (const py::handle weight : fields["weights"]) read(weight, weights_.emplace_back());
    for (const py::handle bias : fields["biases"]) read(bias, biases_.emplace_back());
    for (const py::handle blocks : fields["blocks"]) read(blocks, blocks_.emplace_back());
    params.weights = weights_.data(), params.biases = biases_.data(), params.blocks = blocks_.data();
  }

  void fill(Loss& params) {
    TX_FIELD(kind), TX_FIELD(parameter);
    require_compiled("loss", params.kind);
  }

  void fill(Observations& params) {
    fill(params.loss);
    TX_FIELD(targets), TX_FIELD(weights), TX_FIELD(weight_stride);
    TX_FIELD(operators), TX_FIELD(operator_stride), TX_FIELD(cells);
  }

  template <class T>
  void fill(Prior<T>& params) {
    TX_FIELD(strengths), TX_FIELD(means), TX_FIELD(strength_stride), TX_FIELD(mean_stride);
  }

  void fill(DecodeParams& params) {
    fill(params.program), fill(params.context);
    TX_FIELD(rows), TX_FIELD(latents), TX_FIELD(points);
    if (!fields.contains("targets")) return;
    fill(params.observed), fill(params.prior);
    TX_FIELD(distances), TX_FIELD(objectives);
  }

  void fill(NearestParams& params) {
    fill(params.program);
    TX_FIELD(rows), TX_FIELD(groups), TX_FIELD(queries), TX_FIELD(indices);
  }

  template <class T>
  void fill(Box<T>& params) {
    TX_FIELD(dim), TX_FIELD(bounds);
  }

  template <class T>
  void fill(Adam<T>& params) {
    fill(params.box);
    TX_FIELD(non_negative), TX_FIELD(steps), TX_FIELD(schedule);
  }

  template <class T>
  void fill(QuasiNewton<T>& params) {
    fill(params.box);
    TX_FIELD(non_negative), TX_FIELD(max_evaluations), TX_FIELD(tolerance), TX_FIELD(precision);
    TX_FIELD(close_fit), TX_FIELD(preconditioner);
  }

  template <class T, class Solver>
  void fill(Descent<T, Solver>& params) {
    fill(params.solver), fill(params.prior);
    TX_FIELD(rows), TX_FIELD(starts), TX_FIELD(states);
  }

  template <class Solver>
  void fill(SearchParams<Solver>& params) {
    fill(params.program), fill(params.context), fill(params.observed), fill(params.descent);
    TX_FIELD(until), TX_FIELD(running);
  }

  template <class T, class Solver>
  void fill(PhaseParams<T, Solver>& params) {
    fill(params.descent);
    TX_FIELD(phase), TX_FIELD(count);
    switch (params.phase) {
      case Phase::kBegin:
        return TX_FIELD(first_latents);
      case Phase::kStep:
        return TX_FIELD(jobs), TX_FIELD(values), TX_FIELD(sensitivities), TX_FIELD(gradients), TX_FIELD(until);
      case Phase::kKeepBest:
        return TX_FIELD(latents), TX_FIELD(evaluations), TX_FIELD(statuses);
      case Phase::kRecheck:
        return TX_FIELD(objectives);
      case Phase::kResume:
        return;
    }
  }

  const py::dict& fields;
  std::vector<const float*> weights_, biases_;
  std::vector<const int32_t*> blocks_;
};

// Binds `kernel(params, extra...)` as `name(fields, extra...)`, which runs without the GIL.
template <class Result, class Params, class... Extra>
void bind_kernel(py::module_& m, const char* name, Result (*kernel)(const Params&, Extra...)) {
  m.def(name, [kernel](const py::dict& fields, Extra... extra) {
    ProjectionReader reader(fields);
    const Params params = reader.get<Params>();
    const py::gil_scoped_release unlocked;
    return kernel(params, extra...);
  });
}

// Binds `plan_program(ops, backward)`, which takes a dict of each Op's fields, and gives the Ops with their slots as
// bytes, and the length of a job's record.
template <class Size>
void bind_planner(py::module_& m, Size size_of, bool output_slopes = true) {
  m.def("plan_program", [=](const py::list& descriptions, bool backward) {
    std::vector<Op> ops;
    for (const py::handle fields : descriptions) {
      Op& params = ops.emplace_back();
      TX_FIELD(kind), TX_FIELD(sites), TX_FIELD(width), TX_FIELD(input), TX_FIELD(factor), TX_FIELD(addend);
      TX_FIELD(activation), TX_FIELD(parameter);
      TX_FIELD(source), TX_FIELD(target), TX_FIELD(count), TX_FIELD(entries), TX_FIELD(epsilon);
      require_compiled("activation", params.activation);
    }
    const int64_t record = plan_slots(ops, backward, output_slopes, size_of);
    return py::make_tuple(py::bytes(reinterpret_cast<const char*>(ops.data()), ops.size() * sizeof(Op)), record);
  });
}

void bind_projection(py::module_& m);

}  // namespace tx::bindings
