"""Checks of arguments that several features share. Each failure is a `ValueError` that names the argument."""

import math
from numbers import Integral, Real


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
