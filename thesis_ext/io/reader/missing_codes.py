"""Telling a number that stands for "no value", such as -9999, from data."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

# Numbers that are hardly ever a measurement, those that often are, and those that mostly are.
_NINES = (999.9, 999.99, 9999.0, 9999.9, 9999.99, 99999.0, 99999.9, 999999.0, 9999999.0, 99999999.0)
_RARE: tuple[float, ...] = (
    *(-n for n in _NINES),
    -999.0,
    -999.25,
    -99.9,
    -99.99,
    -6999.0,
    -7999.0,
    -9998.0,
    -32767.0,
    -32768.0,
)
_RARE += tuple(-1111.0 * digit for digit in range(1, 9))
_COMMON = (*_NINES, 999.0, -200.0, -99.0, -888.0, -777.0, 32767.0, 65535.0, 2.0**31 - 1, -(2.0**31), 2.0**32 - 1)
_ORDINARY = (-1.0, -9.0, -9.99, -127.0, 99.0, 99.9, 99.99)
_FILL = (1e20, -1e20, 1e30, -1e30, 9.96921e36, -9.96921e36, 9.9e37, -3.4028235e38)
_CODES = np.array([*_RARE, *_COMMON, *_ORDINARY, *_FILL])


def find_missing_codes(columns: Mapping[str, NDArray[np.float64]], keep: Collection[float]) -> dict[str, list[float]]:
    """The codes in each column that has any. A code is a customary number that lies apart from the column's data.

    A code that is plain in one column needs less evidence in the others.
    """
    found = {name: _codes_in(values, keep, ()) for name, values in columns.items()}
    if known := {code for codes in found.values() for code in codes} - set(_ORDINARY):
        found = {name: _codes_in(values, keep, known) for name, values in columns.items()}
    return {name: codes for name, codes in found.items() if codes}


def _codes_in(column: NDArray[np.float64], keep: Collection[float], known: Collection[float]) -> list[float]:
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    suspect = np.isin(values, _CODES) & ~np.isin(values, list(keep))
    data = values[~suspect]
    if counts.sum() < 10:  # Too few for a number that is often real to stand out.
        suspect &= np.isin(values, [*_RARE, *_FILL, *known])
    if not len(data):
        return [float(value) for value in values[suspect] if value in known or value in _RARE]
    return [
        float(value)
        for value, count in zip(values[suspect], counts[suspect], strict=True)
        if _is_code(value, count, data, value in known)
    ]


def _is_code(value: float, count: int, data: NDArray[np.float64], known: bool) -> bool:
    """Judge `value`, seen `count` times, against the column's other distinct values, sorted."""
    gap = max(data[0] - value, value - data[-1])
    if gap <= abs(value) / 4:  # Such as a price of 999 among others of 800.
        return False
    spread = data[-1] - data[0]
    spacing = np.diff(data[:10] if value < data[0] else data[-10:]).max(initial=0)  # Among its nearest neighbours.
    only_negative = value < 0 <= data[0]
    if known or value in _RARE:
        return bool(only_negative or gap > spread or (count > 1 and gap > max(3 * spacing, 0.1 * spread)))
    if len(data) < 10:  # A list of prices or ratings has wide gaps of its own.
        return bool(gap > 10 * np.abs(data).max() and (len(data) > 2 or abs(value) > 9000))
    if value in _ORDINARY:
        return bool(gap > 3 * spread and (count > 1 or only_negative))
    far = gap > (spread if value < 0 else 2 * spread)  # Real peaks reach further than real troughs.
    return bool(only_negative or far or (count > 2 and gap > max(10 * spacing, 0.1 * spread)))
