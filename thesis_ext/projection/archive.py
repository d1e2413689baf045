"""A fused, frozen layer as bytes: its plain weights and its options. Packed weights depend on the machine."""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from thesis_ext._ops.mlp import Activation
from thesis_ext.projection.layer import ManifoldProjection
from thesis_ext.projection.losses import NAMED, Huber
from thesis_ext.projection.options import nested
from thesis_ext.projection.plan import Planner
from thesis_ext.projection.program import Operation, run_operations, weights_of
from thesis_ext.projection.solvers import AdamSolver, QuasiNewtonSolver


def pack_archive(planner: Planner, gradient: str) -> Tensor:
    """A fused layer as the bytes of an .npz file."""
    snapshot, settings = planner.snapshot, planner.settings
    operations, loss = [*(snapshot.operations or ()), *planner.operator], snapshot.inspection.problem.loss
    tensors = {
        f"{index}.{place}": tensor
        for index, operation in enumerate(operations)
        for place, tensor in enumerate(operation.tensors)
        if tensor is not None
    }
    if snapshot.anchors is not None:
        tensors["anchors"] = snapshot.anchors
    description = {
        "operations": [(kind, len(tensors), parameter) for kind, tensors, parameter in operations],
        "measured": planner.measured,
        "prediction_shape": snapshot.inspection.prediction_shape,
        "point_shape": snapshot.inspection.point_shape,
        "loss": next((name for name, named in NAMED.items() if named == loss), getattr(loss, "delta", None)),
        "gradient": gradient,
        **settings._asdict(),
        "solver": asdict(settings.solver),
    }
    arrays: dict[str, Any] = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
    np.savez(file := io.BytesIO(), description=json.dumps(description, default=lambda number: number.item()), **arrays)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8).to(planner.space.device)


def unpack_archive(archive: Tensor) -> ManifoldProjection:
    arrays = dict(np.load(io.BytesIO(archive.cpu().numpy().tobytes()), allow_pickle=False))
    found = json.loads(arrays.pop("description").item())
    tensors = {name: torch.from_numpy(array).to(archive.device) for name, array in arrays.items()}
    operations = [
        Operation(
            kind if isinstance(kind, str) else Activation(kind),
            tuple(tensors.get(f"{index}.{place}") for place in range(count)),
            parameter,
        )
        for index, (kind, count, parameter) in enumerate(found["operations"])
    ]
    operator = _Program([operations.pop()], found["prediction_shape"]) if found["measured"] else None
    shape, solver = found["latent_shape"], found["solver"]

    return ManifoldProjection(
        _Program(operations, found["point_shape"]),
        shape,
        loss=found["loss"] if isinstance(found["loss"], str) else Huber(found["loss"]),
        operator=operator,
        solver=AdamSolver(**solver) if "stages" in solver else QuasiNewtonSolver(**solver),
        anchors=tensors.get("anchors"),
        starts=found["starts"],
        bounds=found["bounds"] and tuple(nested(bound, shape) for bound in found["bounds"]),
        prior=nested(found["prior"], shape),
        gradient=found["gradient"],
        seed=found["seed"],
    )


class _Program(nn.Module):
    def __init__(self, operations: list[Operation], shape: Sequence[int]) -> None:
        super().__init__()
        self.operations, self.shape = operations, shape
        self.register_buffer("like", weights_of(operations)[0].new_empty(0))  # It shows the dtype and the device.

    def forward(self, rows: Tensor) -> Tensor:
        return run_operations(self.operations, rows.reshape(len(rows), -1)).reshape(-1, *self.shape)
