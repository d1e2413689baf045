"""The solvers' ops: a whole solve on a packed MLP, and one step for decoders that autograd evaluates."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.mlp import MLP_SCHEMA, Mlp
from thesis_ext._ops.native import address, checked, define_op, native

RUNNING = -1  # The status of a job that has not stopped.


class Method(NamedTuple):
    """A solver with its settings, as csrc/core/adam.h and quasi_newton.h read them. Ops take its fields in order."""

    name: Literal["adam", "quasi_newton"]
    table: Tensor  # Adam's schedule, (steps, 3); or the quasi-Newton metric, (dim, dim) or a scalar.
    max_evaluations: int
    tolerance: float
    prior: float
    bounds: Tensor | None  # (2, dim)

    def fields(self, dim: int, like: Tensor) -> dict[str, Any]:
        steps, dense = self.max_evaluations - 1, self.table.dim() > 0
        shape = (steps, 3) if self.name == "adam" else (dim, dim) if dense else ()
        for name, tensor, expected in (("table", self.table, shape), ("bounds", self.bounds, (2, dim))):
            if tensor is not None and checked(name, tensor, expected, like.dtype, like.device) is not tensor:
                raise ValueError(f"expected the solver's {name} to be contiguous")
        fields = {"dim": dim, "prior": self.prior, "bounds": address(self.bounds)}
        if self.name == "adam":
            return fields | {"steps": steps, "schedule": address(self.table)}
        limits = {"max_evaluations": self.max_evaluations, "tolerance": self.tolerance}
        return fields | limits | {"metric": address(self.table), "dense_metric": dense}

    def to(self, device: torch.device) -> "Method":
        return self._replace(
            table=self.table.to(device), bounds=None if self.bounds is None else self.bounds.to(device)
        )

    def state_size(self, dim: int) -> int:
        """The numbers in one job's state. It starts with the latent to evaluate next, or in the end with the answer."""
        return getattr(native, self.kernel("state_size"))(self.fields(dim, self.table))

    def kernel(self, stem: str) -> str:
        return f"{stem}_{self.name}_{str(self.table.dtype).removeprefix('torch.')}"


class Solution(NamedTuple):
    """What each job, one start of one point, ended with."""

    latents: Tensor
    values: Tensor  # (‖x − f(t)‖² + prior·‖t‖²) / 2
    evaluations: Tensor
    statuses: Tensor

    @classmethod
    def empty(cls, starts: Tensor) -> "Solution":
        jobs = starts.shape[:-1]
        counts = (starts.new_empty(jobs, dtype=torch.int32) for _ in range(2))
        return cls(starts.new_empty(starts.shape), starts.new_empty(jobs), *counts)


_METHOD_SCHEMA = "str method, Tensor table, int max_evaluations, float tolerance, float prior, Tensor? bounds"


def _solve(*args: Any) -> tuple[Tensor, ...]:
    mlp, method, (quantized, targets, starts) = Mlp(*args[:5]), Method(*args[5:11]), args[11:]
    if not mlp.backward:
        raise ValueError("expected an MLP packed with its backward pass")
    rows, count = starts.shape[:2]
    starts = mlp.rows("starts", starts, rows, count, mlp.sizes[0])
    targets = mlp.rows("targets", targets, rows, mlp.sizes[-1])
    if quantized is not None:
        quantized = checked("quantized", quantized, (native.quantize_mlp(mlp.layout()),), torch.uint8, starts.device)
    solution = Solution.empty(starts)
    mlp.launch(
        f"solve_{method.name}",
        quantized=address(quantized),
        rows=rows,
        starts_per_row=count,
        targets=address(targets),
        starts=address(starts),
        **method.fields(mlp.sizes[0], starts),
        **dict(zip(Solution._fields, map(address, solution), strict=True)),
    )
    return tuple(solution)


#: The fields of a `Solution`, for targets (rows, outputs) and starts (rows, starts per row, dim). With `quantized`,
#: from `quantize_mlp`, the solve is for a close approximation of the MLP.
solve = define_op(
    f"solve({MLP_SCHEMA}, {_METHOD_SCHEMA}, Tensor? quantized, Tensor targets, Tensor starts)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _solve,
    lambda *args: tuple(Solution.empty(args[-1])),
)


def _step(*args: Any) -> None:
    method, (dim, jobs, trial_values, gradients, states, values, evaluations, statuses) = Method(*args[:6]), args[6:]
    count, total, real = len(jobs), len(states), method.table.dtype
    tensors = {
        "jobs": (jobs, (count,), torch.int64),
        "trial_values": (trial_values, (count,), real),
        "gradients": (gradients, (count, dim), real),
        "states": (states, (total, method.state_size(dim)), real),
        "values": (values, (total,), real),
        "evaluations": (evaluations, (total,), torch.int32),
        "statuses": (statuses, (total,), torch.int32),
    }
    for name, (tensor, shape, dtype) in tensors.items():
        if tensor is not None and checked(name, tensor, shape, dtype, states.device) is not tensor:
            raise ValueError(f"expected {name} to be contiguous")
    pointers = {name: address(tensor) for name, (tensor, _, _) in tensors.items()}
    fields = method.fields(dim, states) | pointers | {"count": count, "total": total}
    if cuda.is_gpu(states.device) and cuda.obstacle(states.device) is None:
        cuda.launch(method.kernel("step"), states.device, fields)
    elif states.is_cpu:
        getattr(native, method.kernel("step"))(fields)
    else:
        raise ValueError(f"expected the solver's states on the CPU, since no kernel can run on {states.device}")


#: Advances the listed jobs by one evaluation, in place; with no gradients, begins them. See `StepParams`.
step = define_op(
    f"step({_METHOD_SCHEMA}, int dim, Tensor jobs, Tensor trial_values, Tensor(a!)? gradients, Tensor(b!) states, "
    "Tensor(c!) values, Tensor(d!) evaluations, Tensor(e!) statuses) -> ()",
    _step,
    lambda *args: None,
)
