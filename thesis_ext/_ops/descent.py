"""A batch of solver states, and the kernels that advance them. See csrc/core/descent.h."""

from enum import IntEnum
from typing import Any, Literal

import torch
from torch import Tensor

from thesis_ext._ops import cuda
from thesis_ext._ops.decode import Observations, Prior
from thesis_ext._ops.native import address, checked, native
from thesis_ext._ops.program import Packed

RUNNING = -1  # The status of a job that has not stopped.
CLOSE_FIT = 0.1  # See `close_fit` in csrc/core/quasi_newton.h.
NO_PAUSE = 2**31 - 1  # An `until` that lets every job run to its end.
_FLOAT32_PRECISION = torch.finfo(torch.float32).eps
QUANTIZED_PRECISION = 1e-5  # The error of a row's value in 16 bits, over its sensitivity.


class Phase(IntEnum):
    """`Phase` in csrc/core/descent.h, member for member."""

    BEGIN = 0
    STEP = 1
    KEEP_BEST = 2
    RECHECK = 3
    RESUME = 4


class Method:
    """A solver with its settings, as csrc/core/adam.h or quasi_newton.h reads them.

    Adam's `schedule` is (max_evaluations − 1, 3), L-BFGS's optional `preconditioner` (dim, dim), and `bounds` (2, dim).
    The solver steps on `device` if the kernels can run there, and otherwise on the CPU.
    """

    def __init__(
        self,
        name: Literal["adam", "quasi_newton"],
        dim: int,
        dtype: torch.dtype,
        device: torch.device,
        *,
        max_evaluations: int,
        schedule: Tensor | None = None,
        preconditioner: Tensor | None = None,
        tolerance: float = 0.0,
        close_fit: float = CLOSE_FIT,
        bounds: Tensor | None = None,
        non_negative: bool = True,
    ) -> None:
        self.name, self.dim, self.dtype, self.max_evaluations = name, dim, dtype, max_evaluations
        self.on_gpu = cuda.usable(device)
        self.device = device if self.on_gpu else torch.device("cpu")
        self.schedule = self._own("schedule", schedule, (max_evaluations - 1, 3))
        self.preconditioner = self._own("preconditioner", preconditioner, (dim, dim))
        self.bounds = self._own("bounds", bounds, (2, dim))
        self.fields: dict[str, Any] = {"dim": dim, "bounds": address(self.bounds), "non_negative": non_negative}
        if name == "adam":
            self.fields |= {"steps": max_evaluations - 1, "schedule": address(self.schedule)}
        else:
            self.fields |= {"max_evaluations": max_evaluations, "tolerance": tolerance, "close_fit": close_fit}
            self.fields |= {"precision": torch.finfo(dtype).eps, "preconditioner": address(self.preconditioner)}
        suffix = f"{name}_{str(dtype).removeprefix('torch.')}"
        self.phase_kernel, self.search_kernel = f"phase_{suffix}", f"search_{name}"
        self.state_size: int = getattr(native, f"state_size_{suffix}")(self.fields)

    def check_fits(self, program: Packed) -> None:
        if not program.backward or program.inputs != self.dim or self.dtype != torch.float32:
            raise ValueError(f"expected a float32 program of {self.dim} inputs, packed with its backward pass")

    def _own(self, name: str, tensor: Tensor | None, shape: tuple[int, int]) -> Tensor | None:
        if tensor is None:
            return None
        tensor = tensor.to(self.device, self.dtype)
        return checked(name, tensor, shape, self.dtype, tensor.device)

    def __reduce__(self) -> Any:
        raise TypeError("a Method holds addresses, and cannot be copied")


class Descent:
    """One job for each of `starts`, (rows, starts per row, dim). Tensors are on the method's device.

    `keep_best` fills `latents`, `statuses` and `evaluations`, the last over all of a row's starts.
    """

    def __init__(self, method: Method, starts: Tensor, prior: Prior) -> None:
        rows, count, _ = starts.shape
        starts = checked("starts", starts, (rows, count, method.dim), method.dtype, starts.device)
        if not (method.on_gpu or starts.is_cpu):
            raise ValueError(f"expected the starts on the CPU, where this solver steps, got {starts.device}")
        self.method, self.prior, self.rows, self.starts = method, prior, rows, count
        self.states, self.latents = (
            starts.new_empty(rows * count, method.state_size),
            starts.new_empty(rows, method.dim),
        )
        self.evaluations = starts.new_empty(rows, dtype=torch.int32)
        self.statuses = torch.empty_like(self.evaluations)
        self.may_have_failed = True  # False if `keep_best` found every row finite.
        self._observed: Observations | None = None
        # Every kernel reads what it needs of these. "running" is at least the number of running jobs.
        self._fields = {
            **method.fields,
            **prior.fields(rows, method.dim, starts),
            "rows": rows,
            "starts": count,
            "running": rows * count,
            "first_latents": starts.data_ptr(),
            "states": self.states.data_ptr(),
            "latents": self.latents.data_ptr(),
            "evaluations": self.evaluations.data_ptr(),
            "statuses": self.statuses.data_ptr(),
        }
        self._run(Phase.BEGIN, rows * count)

    def search(self, program: Packed, observed: Observations, until: int = NO_PAUSE) -> None:
        """Run every job on a fused decoder until it stops, or pauses at `until` evaluations."""
        method, fields = self.method, self._fields
        method.check_fits(program)
        if observed is not self._observed or program.outputs != fields["outputs"]:
            fields.update(observed.fields(self.rows, program), outputs=program.outputs)
            self._observed = observed
        precision = _FLOAT32_PRECISION if program.quantized is None else QUANTIZED_PRECISION
        program.launch(method.search_kernel, {**fields, **program.fields, "until": until, "precision": precision})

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
        self._fields.update({name: tensor.data_ptr() for name, tensor in arrays.items()}, until=until)
        return self._run(Phase.STEP, count)

    def keep_best(self) -> None:
        """End all jobs but each row's best, which goes on if it has only paused, and report it."""
        self._fields["running"] = self.rows
        self.may_have_failed = self._run(Phase.KEEP_BEST, self.rows) != 0

    def recheck(self, objectives: Tensor) -> bool:
        """Restart the rows whose true `objectives` are not what their jobs saw. Returns whether there may be any."""
        objectives = checked("objectives", objectives, (self.rows,), self.states.dtype, self.states.device)
        self._fields["objectives"] = objectives.data_ptr()
        changed = self._run(Phase.RECHECK, self.rows)
        self._fields["running"] = self.rows if changed is None else changed
        return changed != 0

    def resume(self) -> None:
        """Restart each job that `keep_best` has not ended from its answer, with its curvature pairs."""
        self._run(Phase.RESUME, self.rows * self.starts)

    def _run(self, phase: Phase, count: int) -> int | None:
        """How many items `PhaseParams::run` flagged; None on a GPU, where asking would make the host wait."""
        fields = self._fields
        fields["phase"], fields["count"] = phase, count
        if self.method.on_gpu:
            cuda.launch(self.method.phase_kernel, self.states.device, fields.copy())
            return None
        return getattr(native, self.method.phase_kernel)(fields, torch.get_num_threads())
