"""Telling a sentinel value, such as -9999 for "no value", from a measurement."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from thesis_ext.io.options import Keep, as_list, as_numbers, option

# The customary sentinels: those that are hardly ever a measurement, and those that often are.
_NINES = (999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 99999.9, 999999, 9999999, 99999999)
_RARELY_DATA = {-n for n in (*_NINES, 99.9, 99.99, 999, 999.25, 6999, 7999, 9998, 32767, 32768)}
_RARELY_DATA |= {-n for n in range(1111, 9999, 1111)}
_RARELY_DATA |= {sign * fill for sign in (1, -1) for fill in (1e20, 1e30, 9.96921e36, 9.9e37, 3.4028235e38)}
_OFTEN_DATA = {*_NINES, 99, 99.9, 99.99, 999, 2**15 - 1, 2**16 - 1, 2**31 - 1, 2**32 - 1}
_OFTEN_DATA |= {-1, -9, -9.99, -99, -127, -200, -777, -888, -(2**31)}


def spellings(number: float) -> set[float]:
    """The number, and what single precision makes of it: -999.9 becomes -999.90002. Counts must keep every digit."""
    return {number, float(np.float32(number))} if number % 1 or 1e19 < abs(number) < 3.40283e38 else {number}


_CUSTOMARY = {spelling: float(number) for number in _RARELY_DATA | _OFTEN_DATA for spelling in spellings(number)}


def find_sentinels(
    columns: Mapping[str, NDArray[np.float64]], keep: Keep, warnings: list[str]
) -> dict[str, list[float]]:
    """The sentinels of each column that has any. Raises ValueError for a number that may or may not be one.

    Three things speak for a customary number that lies apart from its column's other values: it recurs, it lies far
    from them, or it does both in another column. Two of them make it a sentinel. A lone one is data, even if far.
    """
    if "all" in as_list(keep):
        return {}
    may_blank, kept = "warn" not in as_list(keep), as_numbers(keep)
    suspects = [(name, *suspect) for name, values in columns.items() for suspect in _suspects(values, kept)]
    proven = {number for _, number, count, is_far in suspects if count > 1 and is_far}
    found: dict[str, list[float]] = {}
    for name, number, count, is_far in suspects:
        finding = f"column {name!r} holds {number:.10g} {f'{count:,} times' if count > 1 else 'once'}"
        advice = f"if it means 'no value', pass {option('missing', number)}; if it is data, {option('keep', number)}"
        if may_blank and (count > 1) + is_far + (number in proven) > 1:
            found.setdefault(name, []).append(number)
        elif is_far:
            warnings.append(f"{finding}, far from its other values, and it was read as data; {advice}")
        elif may_blank and (count > 1 or number in proven):
            raise ValueError(f"{finding}, apart from its other values; {advice}")
    return found


def _suspects(column: NDArray[np.float64], keep: Collection[float]) -> Iterator[tuple[float, int, bool]]:
    """Each customary number that lies apart from the other values, with its count and whether it lies far from them.

    Apart is outside their range by over a quarter of its size and three times their spacing at that end. Far is over
    three times their range away, which for a number that is often real takes ten different values to tell.
    """
    if not len(column) or not {np.fmin.reduce(column), np.fmax.reduce(column)} & _CUSTOMARY.keys():
        return
    values, counts = np.unique(column[np.isfinite(column)], return_counts=True)
    customary = np.isin(values, [spelling for spelling, number in _CUSTOMARY.items() if number not in keep])
    others = values[~customary]
    for number, count in zip(map(_CUSTOMARY.__getitem__, values[customary]), counts[customary].tolist(), strict=True):
        if not len(others):
            if not -100 < number < 9000:  # A constant -1 or 999 is nothing odd.
                yield number, count, number in _RARELY_DATA
            continue
        gap, nearest = max(others[0] - number, number - others[-1]), others[:10] if number < others[0] else others[-10:]
        spacing = np.diff(nearest).max() if len(others) > 1 else max(abs(others[0]), 1)
        if gap > max(abs(number) / 4, 3 * spacing):  # Unlike 999 beside 800, or beside 199, 299 and 499.
            yield number, count, bool(gap > 3 * np.ptp(others)) and (len(others) >= 10 or number in _RARELY_DATA)
