"""Checks on arguments and on what callbacks return. Each failure is a `ValueError` that names the cause."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from thesis_ext.bounds._torch import to_numpy

Floats = NDArray[np.float64]

# A declared limit counts as broken only past this relative margin, which float32 rounding stays within.
ROUNDING = 1e-6


def number(name: str, value: Any, low: float = 0.0, high: float = math.inf, *, infinite: bool = False) -> float:
    """`value` as a float in [low, high], finite unless `infinite`."""
    array = np.asarray(to_numpy(value))
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be one number, not {value!r}")
    result = float(array.item())
    if not low <= result <= high or (math.isinf(result) and not infinite):
        limits = f"at least {low:g}" if math.isinf(high) else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be {limits if infinite else f'finite and {limits}'}, not {result}")
    return result


def positive(name: str, value: Any) -> float:
    """`value` as a finite float above zero."""
    result = number(name, value)
    if result == 0:
        raise ValueError(f"{name} must be above 0")
    return result


def finite(name: str, values: ArrayLike) -> Floats:
    """`values` as a float64 array of its own, without NaN or infinity."""
    try:
        array = np.asarray(to_numpy(values), dtype=np.float64).copy()
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers, in one array: {error}") from None
    if bad := np.count_nonzero(~np.isfinite(array)):
        raise ValueError(f"{name} must be finite, but {bad} of {array.size} values are NaN or infinite")
    return array


def probabilities(name: str, values: ArrayLike) -> Floats:
    """`values` as distributions along the last axis, rescaled to sum to exactly 1."""
    array = np.atleast_1d(finite(name, values))
    totals = array.sum(axis=-1, keepdims=True)
    if (array < 0).any() or (np.abs(totals - 1) > ROUNDING).any():
        raise ValueError(f"{name} must be probabilities, which are non-negative and sum to 1")
    return array / totals


def row_losses(values: ArrayLike, rows: int) -> Floats:
    """What a loss callback returned, as `rows` finite floats."""
    losses = finite("the losses", values)
    if losses.size != rows or losses.squeeze().ndim > 1:
        raise ValueError(f"loss must return one value for each of the {rows} rows, but gave the shape {losses.shape}")
    return losses.reshape(rows)
