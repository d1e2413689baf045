"""A fused, frozen layer as bytes: its plain weights and its options. Packed weights depend on the machine."""

import io
import json
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thesis_ext._ops.program import Activation, Kind, Op
from thesis_ext.projection.layer import ManifoldProjection
from thesis_ext.projection.losses import NAMED, Huber
from thesis_ext.projection.options import nested
from thesis_ext.projection.plan import Planner
from thesis_ext.projection.solvers import AdamSolver, QuasiNewtonSolver
from thesis_ext.projection.tracing import Replay


def pack_archive(planner: Planner, gradient: str) -> Tensor:
    """A fused layer as the bytes of an .npz file."""
    snapshot, settings = planner.snapshot, planner.settings
    lowered, loss = planner.fusion.lowered, snapshot.inspection.problem.loss
    assert lowered is not None
    tensors = {} if snapshot.anchors is None else {"anchors": snapshot.anchors}

    def stored(value: object) -> object:
        """A tensor is stored under a name, which takes its place."""
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value
            return name
        return value

    description = {
        "decoder": [list(map(stored, op)) for op in lowered.decoder],
        "operator": [list(map(stored, op)) for op in lowered.operator or ()],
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
    like = torch.empty(0, dtype=torch.float32, device=archive.device)

    def replay(rows: list[list[Any]], shape: list[int]) -> Replay:
        ops = [Op._make(tensors[field] if isinstance(field, str) else field for field in row) for row in rows]
        return Replay(
            [op._replace(kind=Kind(op.kind), activation=Activation(op.activation)) for op in ops], shape, like
        )

    operator = replay(found["operator"], found["prediction_shape"]) if found["operator"] else None
    shape, solver = found["latent_shape"], found["solver"]

    return ManifoldProjection(
        replay(found["decoder"], found["point_shape"]),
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
        backend=found["backend"],
    )
