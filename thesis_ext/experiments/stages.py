"""Stage files: nested plain values, arrays and tensors, kept without pickle under a fingerprint of their inputs."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from torch import Tensor

from thesis_ext.io.model_file import load_model, save_model

_KIND = "stage of an experiment"


def save_stage(path: Path, value: Any) -> None:
    """Write dicts, lists and tuples of JSON values, numeric arrays and tensors; anything else is a `TypeError`."""
    tensors: dict[str, Tensor] = {}
    tree = _encode(value, tensors)
    save_model(path, _KIND, tensors, {"tree": tree})


def load_stage(path: Path) -> Any:
    """Read what `save_stage` wrote, with tensors on the CPU. A damaged file is a `ValueError`."""
    tensors, settings = load_model(path, _KIND)
    return _decode(settings["tree"], tensors)


def fingerprint(value: Any) -> str:
    """A digest of the contents of settings and data: what a stage can hold, and also dataclasses and DataFrames."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return hashlib.sha256(json.dumps([fingerprint(item) for item in value]).encode()).hexdigest()
    return joblib.hash(value.numpy(force=True) if isinstance(value, Tensor) else value, hash_name="sha1")


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        key = str(len(tensors))
        tensors[key] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"tensor" if isinstance(value, Tensor) else "array": key}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(item, tensors) for item in value]}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a stage holds JSON values, arrays and tensors, not a {type(value).__name__}")


def _decode(tree: Any, tensors: dict[str, Tensor]) -> Any:
    match tree:
        case {"tensor": key}:
            return tensors[key]
        case {"array": key}:
            return tensors[key].numpy()
        case {"dict": pairs}:
            return {_decode(key, tensors): _decode(item, tensors) for key, item in pairs}
        case {"list": items}:
            return [_decode(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item, tensors) for item in items)
    return tree
