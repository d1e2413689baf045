"""A batch of solver states, and the kernels that move them on. See csrc/core/descent.h."""

from enum import IntEnum
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.mlp import Mlp, Observations, Prior
from thesis_ext._ops.native import address, checked, native

RUNNING = -1  # The status of a job that has not stopped.
NO_PAUSE = 2**31 - 1
_QUANTIZED_PRECISION = 1e-5  # The error of a row's value in 16-bit integers, over its sensitivity.


class Phase(IntEnum):
    """The values are those of `Phase` in csrc/core/descent.h."""

    BEGIN = 0
    STEP = 1
    KEEP_BEST = 2
    RECHECK = 3


class Method:
    """A solver with its settings, as csrc/core/adam.h or quasi_newton.h reads them.

    `table` is Adam's schedule, (max_evaluations − 1, 3), or the quasi-Newton preconditioner, (dim, dim) or None.
    `bounds` is (2, dim). The solver steps on `device` if the kernels can run there, and otherwise on the CPU.
    """

    def __init__(
        self,
        name: Literal["adam", "quasi_newton"],
        dim: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        max_evaluations: int,
        table: Tensor | None = None,
        tolerance: float = 0.0,
        bounds: Tensor | None = None,
        non_negative: bool = True,
    ) -> None:
        self.name, self.dim, self.dtype, self.max_evaluations = name, dim, dtype, max_evaluations
        self.on_gpu = cuda.usable(device)
        self.device = device if self.on_gpu else torch.device("cpu")
        self.table = self._own("table", table, (max_evaluations - 1, 3) if name == "adam" else (dim, dim))
        self.bounds = self._own("bounds", bounds, (2, dim))
        self.fields: dict[str, Any] = {"dim": dim, "bounds": address(self.bounds), "non_negative": non_negative}
        if name == "adam":
            self.fields |= {"steps": max_evaluations - 1, "schedule": address(self.table)}
        else:
            self.fields |= {"max_evaluations": max_evaluations, "tolerance": tolerance}
            self.fields |= {"precision": torch.finfo(dtype).eps, "preconditioner": address(self.table)}
        suffix = f"{name}_{str(dtype).removeprefix('torch.')}"
        self.phase_kernel, self.search_kernel = f"phase_{suffix}", f"search_{name}"
        self.state_size: int = getattr(native, f"state_size_{suffix}")(self.fields)

    def _own(self, name: str, tensor: Tensor | None, shape: tuple[int, int]) -> Tensor | None:
        if tensor is None:
            return None
        tensor = tensor.to(self.device, self.dtype)
        return checked(name, tensor, shape, self.dtype, tensor.device)

    def __reduce__(self) -> Any:
        raise TypeError("a Method holds addresses, and cannot be copied")


class Best(NamedTuple):
    """Each row's best job."""

    latents: Tensor
    evaluations: Tensor  # Over all its starts.
    statuses: Tensor
    may_have_failed: bool  # False if every row is known to be finite.


class Descent:
    """One job for each of `starts`, (rows, starts per row, dim). Tensors are on the method's device."""

    def __init__(self, method: Method, starts: Tensor, prior: Prior) -> None:
        rows, count, _ = starts.shape
        starts = checked("starts", starts, (rows, count, method.dim), method.dtype, starts.device)
        self.method, self.prior, self.rows, self.starts = method, prior, rows, count
        self.expected = rows * count  # No more jobs than this are running.
        self.states = starts.new_empty(rows * count, method.state_size)
        self.fields = {"rows": rows, "starts": count, "states": self.states.data_ptr(), **method.fields}
        self.fields |= prior.fields(rows, method.dim, starts)
        self._run({"phase": Phase.BEGIN, "count": rows * count, "first_latents": starts.data_ptr()})

    def search(self, mlp: Mlp, observed: Observations, until: int = NO_PAUSE) -> None:
        """Run every job on a fused decoder until it stops, or pauses at `until` evaluations."""
        if not mlp.backward or mlp.inputs != self.method.dim or self.method.dtype != torch.float32:
            raise ValueError(f"expected a float32 MLP of {self.method.dim} inputs, packed with its backward pass")
        fields = {"until": until, "running": self.expected, **self.fields, **observed.fields(self.rows, mlp)}
        if mlp.quantized is not None:
            fields["precision"] = _QUANTIZED_PRECISION
        mlp.launch(self.method.search_kernel, fields)

    def running(self, until: int = NO_PAUSE) -> Tensor:
        """The jobs that have neither stopped nor paused."""
        progress = self.states.view(torch.int32)
        return ((progress[:, 0] == RUNNING) & (progress[:, 1] < until)).nonzero()[:, 0].contiguous()

    def trials(self, jobs: Tensor) -> Tensor:
        """The latents that these jobs ask to have evaluated."""
        header = 1 + 8 // self.states.itemsize
        return self.states[:, header : header + self.method.dim].index_select(0, jobs)

    def step(self, jobs: Tensor, values: Tensor, sensitivities: Tensor, gradients: Tensor, until: int) -> int | None:
        """Take in the evaluations of `trials(jobs)`. Returns how many of the jobs do not go on; None on a GPU."""
        count, like = len(jobs), self.states
        arrays = {
            "jobs": checked("jobs", jobs, (count,), torch.int64, like.device),
            "values": checked("values", values, (count,), like.dtype, like.device),
            "sensitivities": checked("sensitivities", sensitivities, (count,), like.dtype, like.device),
            "gradients": checked("gradients", gradients, (count, self.method.dim), like.dtype, like.device),
        }
        pointers = {name: tensor.data_ptr() for name, tensor in arrays.items()}
        return self._run({"phase": Phase.STEP, "count": count, "until": until, **pointers})

    def keep_best(self) -> Best:
        """End all jobs but each row's best, which goes on if it has only paused."""
        rows = self.expected = self.rows
        latents = self.states.new_empty(rows, self.method.dim)
        evaluations = latents.new_empty(rows, dtype=torch.int32)
        statuses = torch.empty_like(evaluations)
        pointers = {
            "latents": latents.data_ptr(),
            "evaluations": evaluations.data_ptr(),
            "statuses": statuses.data_ptr(),
        }
        return Best(
            latents, evaluations, statuses, self._run({"phase": Phase.KEEP_BEST, "count": rows, **pointers}) != 0
        )

    def recheck(self, objectives: Tensor) -> bool:
        """Restart the rows whose true `objectives` are not what their jobs saw. Returns whether there may be any."""
        objectives = checked("objectives", objectives, (self.rows,), self.states.dtype, self.states.device)
        changed = self._run({"phase": Phase.RECHECK, "count": self.rows, "objectives": objectives.data_ptr()})
        self.expected = self.rows if changed is None else changed
        return self.expected > 0

    def _run(self, fields: dict[str, Any]) -> int | None:
        """How many items need attention; None on a GPU, where asking would make the host wait."""
        fields |= self.fields
        if self.method.on_gpu:
            cuda.launch(self.method.phase_kernel, self.states.device, fields)
            return None
        if not self.states.is_cpu:
            raise ValueError(f"expected the starts on the CPU, where this solver steps, got {self.states.device}")
        return getattr(native, self.method.phase_kernel)(fields, torch.get_num_threads())
