"""Model files: safetensors holding tensors, a kind, a format version, plain JSON settings and a checksum. No pickle.

Format 1 has no checksum.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from thesis_ext.io.atomic import StrPath, atomic_path

FORMAT_VERSION = 2
_HEADER_KEY = "thesis_ext"
Model = TypeVar("Model")


def save_model(path: StrPath, kind: str, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    """Write a model atomically. `settings` must be representable in JSON."""
    on_cpu = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = {"kind": kind, "format_version": FORMAT_VERSION, "settings": json.loads(json.dumps(settings))}
    header["sha256"] = _checksum(on_cpu, header)
    with atomic_path(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(on_cpu, metadata={_HEADER_KEY: json.dumps(header)}))


def load_model(path: StrPath, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the CPU tensors and the settings of a model of the given kind, or raise `ValueError` saying why not."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no model file at {path}")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            found, version, settings = header["kind"], int(header["format_version"]), header["settings"]
            # Copied out of the memory map, so that the model outlives changes to its file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a thesis-ext model file, or is damaged ({error})") from error
    if found != kind:
        raise ValueError(f"{path} holds a {found}, not a {kind}")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, newer than {FORMAT_VERSION}; upgrade thesis-ext")
    if (version != 1 or "sha256" in header) and header.pop("sha256", None) != _checksum(tensors, header):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    return tensors, settings


def restore_model(path: StrPath, kind: str, rebuild: Callable[[dict[str, Tensor], dict[str, Any]], Model]) -> Model:
    """`rebuild(tensors, settings)` for a file of finite weights. Whatever that fails on is reported as damage.

    `rebuild` must check each size in the settings against a tensor or a limit before it allocates by it.
    """
    tensors, settings = load_model(path, kind)
    try:
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise ValueError(f"{name!r} holds NaN or an infinity")
        return rebuild(tensors, settings)
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else f"its parts do not agree ({error!r})"
        raise ValueError(f"{path} is damaged: {' '.join(cause.split())[:300]}") from error


def _checksum(tensors: Mapping[str, Tensor], header: object) -> str:
    layout = {name: [str(tensor.dtype), tensor.shape] for name, tensor in sorted(tensors.items())}
    digest = hashlib.sha256(json.dumps([header, layout]).encode())
    for name in layout:
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
