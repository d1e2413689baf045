"""Model files: safetensors holding tensors, a kind, a format version and plain JSON settings. No pickle."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from thesis_ext.io.atomic import StrPath, atomic_path

FORMAT_VERSION = 1
_HEADER_KEY = "thesis_ext"


def save_model(path: StrPath, kind: str, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    """Write a model atomically. `settings` must be representable in JSON."""
    header = json.dumps({"kind": kind, "format_version": FORMAT_VERSION, "settings": settings})
    on_cpu = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    with atomic_path(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(on_cpu, metadata={_HEADER_KEY: header}))


def load_model(path: StrPath, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the CPU tensors and the settings of a model of the given kind, or raise `ValueError` saying why not."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no model file at {path}")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            # Copied out of the memory map, so that the model outlives changes to its file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        found, version, settings = header["kind"], int(header["format_version"]), header["settings"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a thesis-ext model file, or is damaged ({error})") from error
    if found != kind:
        raise ValueError(f"{path} holds a {found}, not a {kind}")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, newer than {FORMAT_VERSION}; upgrade thesis-ext")
    return tensors, settings
