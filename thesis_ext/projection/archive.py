"""A fused, frozen layer as bytes: its plain weights and its options. Packed weights would depend on the machine.

Fields and enum members are stored by name, so adding or reordering them does not change an exported program's meaning.
"""

import io
import json
from dataclasses import asdict
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thesis_ext._ops.decode import LossKind
from thesis_ext._ops.program import Activation, Kind, Op, Program
from thesis_ext.projection.layer import ManifoldProjection
from thesis_ext.projection.losses import CellLoss, make_loss
from thesis_ext.projection.options import nested
from thesis_ext.projection.plan import Planner
from thesis_ext.projection.solvers import AdamSolver, QuasiNewtonSolver
from thesis_ext.projection.tracing import Replay


def pack_archive(planner: Planner, gradient: str) -> Tensor:
    """A fused layer as the bytes of an .npz file."""
    snapshot, settings = planner.snapshot, planner.settings
    lowered, loss = planner.fusion.lowered, snapshot.inspection.problem.loss
    assert lowered is not None and isinstance(loss, CellLoss)
    tensors = {} if snapshot.anchors is None else {"anchors": snapshot.anchors}

    def stored(value: object) -> object:
        """A tensor is stored under a name, which takes its place."""
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value
            return name
        return value.name if isinstance(value, Enum) else value

    def describe(program: Program) -> list[dict[str, object]]:
        return [{field: stored(value) for field, value in op._asdict().items()} for op in program]

    description = {
        "decoder": describe(lowered.decoder),
        "operator": describe(lowered.operator or ()),
        "prediction_shape": snapshot.inspection.prediction_shape,
        "point_shape": snapshot.inspection.point_shape,
        "loss": loss.kind.name,
        "loss_parameter": loss.parameter,
        "gradient": gradient,
        **settings._asdict(),
        "solver": asdict(settings.solver),
    }
    arrays: dict[str, Any] = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
    np.savez(file := io.BytesIO(), description=json.dumps(description, default=lambda number: number.item()), **arrays)
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8).to(planner.space.device)


def unpack_archive(archive: Tensor) -> ManifoldProjection:
    """A layer with the same options, whose decoder replays the stored program."""
    arrays = dict(np.load(io.BytesIO(archive.cpu().numpy().tobytes()), allow_pickle=False))
    found = json.loads(arrays.pop("description").item())
    tensors = {name: torch.from_numpy(array).to(archive.device) for name, array in arrays.items()}
    like = torch.empty(0, dtype=torch.float32, device=archive.device)

    def restore(op: dict[str, Any]) -> Op:
        op |= {"kind": Kind[op["kind"]], "activation": Activation[op["activation"]]}
        op |= {field: tensors[name] for field, name in op.items() if isinstance(name, str)}
        return Op(**op)

    def replay(ops: list[dict[str, Any]], shape: list[int]) -> Replay:
        return Replay(list(map(restore, ops)), shape, like)

    operator = replay(found["operator"], found["prediction_shape"]) if found["operator"] else None
    shape, solver = found["latent_shape"], found["solver"]

    return ManifoldProjection(
        replay(found["decoder"], found["point_shape"]),
        shape,
        loss=make_loss(LossKind[found["loss"]], found["loss_parameter"]),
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
