"""Checks of arguments that several features share. Each failure is a `ValueError` that names the argument."""

import math
from numbers import Integral, Real
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Return `value` as an int, or say that it is not a whole number in the range. `True` and `3.0` are refused."""
    highest = math.inf if most is None else most
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= highest:
        limits = f"of at least {least:,}" if most is None else f"from {least:,} to {most:,}"
        raise ValueError(f"expected {name} to be a whole number {limits}, got {value!r}")
    return int(value)


def non_negative(name: str, value: object) -> float:
    """Return `value` as a float, or say that it is not a finite number of at least 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"expected {name} to be a finite number of at least 0, got {value!r}")
    return float(value)


def fraction(name: str, value: object) -> float:
    """Return `value` as a float, or say that it is not one number strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise ValueError(f"expected {name} to be one number between 0 and 1, such as 0.9 for 90%, got {value!r}")
    return float(value)


def usable_device(name: "str | int | torch.device") -> "torch.device":
    """The CPU, or one of this machine's accelerators such as "cuda:1", in any letter case; or say why not."""
    import torch

    kind, colon, index = (f"cuda:{name}" if isinstance(name, int) else str(name)).strip().lower().partition(":")
    accelerator = torch.accelerator.current_accelerator()
    if kind not in ("cpu", "cuda", accelerator and accelerator.type) or (colon and not index.isdecimal()):
        raise ValueError(f"expected device to be cpu, cuda or cuda:N, got {name!r}")
    if int(index or 0) >= (count := torch.get_device_module(kind).device_count()):
        raise ValueError(f"there is no device {name}: torch sees {count} of that kind")
    return torch.device(kind, int(index)) if colon and kind != "cpu" else torch.device(kind)
