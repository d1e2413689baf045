"""Rows that lack a time or repeat one: one rule for files and DataFrames."""

import shlex
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.columns import listing
from thesis_ext.io.options import Duplicates, option
from thesis_ext.io.report import Report, cell_error, place_of

_FEW = 0.05  # The share of rows that may lack a time, or contradict another row, before the table is refused.


def drop_timeless(cells: pd.DataFrame, timeless: NDArray[np.bool_], report: Report) -> pd.DataFrame:
    """The rows that have a time. Raises ValueError unless the others are few."""
    if not timeless.any():
        return cells
    places = f"{'lines' if cells.index.name == 'line' else 'rows'} {listing(cells.index[timeless].tolist())}"
    if timeless.all() or timeless.sum() > max(1, _FEW * len(timeless)):
        raise ValueError(f"{listing(report.time_columns)} gives no time on {places}; fill it in, or name another time")
    report.warnings.append(f"skipped {places}, for want of a time")
    return cells[~timeless]


def one_row_per_time(
    numbers: pd.DataFrame,
    times: pd.DatetimeIndex,
    cells: pd.DataFrame,
    how: Duplicates | None,
    report: Report,
    keys: Sequence[Any] = (),
) -> pd.DataFrame:
    """`numbers` in time order, with the rows of each time merged. `cells` are the same rows as they were given.

    Unasked, only a few may differ, as when the clocks go back, and those are averaged. More are several series.
    With `keys`, the columns of `cells` that tell series apart, the index and the order are (*keys, time).
    """
    for key in keys:
        if (nameless := (cells[key].isna() | (cells[key] == "")).to_numpy(bool)).any():
            raise cell_error(cells[key], nameless.argmax(), "does not say which series the row belongs to")
    numbers = numbers.copy(deep=False)
    numbers.index = index = pd.MultiIndex.from_arrays([*(cells[key] for key in keys), times]) if keys else times
    if index.is_monotonic_increasing and index.is_unique:
        return numbers
    repeated = index.duplicated()
    report.duplicates = int(repeated.sum())
    if not repeated.any():
        return numbers.sort_index()
    groups = numbers.groupby(level=list(range(index.nlevels)) if keys else 0, observed=True)
    if how:
        return groups.sum(min_count=1) if how == "sum" else groups.agg(how)
    differing = (groups.max() > groups.min()).any(axis=1)
    clashing = index.isin(differing.index[differing])
    conflicts = repeated & clashing
    others, many = cells.drop(columns=list(keys)), conflicts.sum() > max(1, _FEW * len(times))
    apart = _series_keys(index, others, report) if many else _short_series(clashing, index, others, report)
    if many or apart:
        row = int(conflicts.argmax())
        raise ValueError(
            f"{conflicts.sum():,} rows repeat the time of another with other values, such as {times[row]} on "
            f"{place_of(cells.index, row)}; {_remedy(apart, cells, report)}"
        )
    if conflicts.any():
        report.warnings.append(f"rows with one time were averaged: {listing(map(str, differing.index[differing]))}")
    return groups.first().mask(differing, groups.mean(), axis=0)


def _short_series(clashing: NDArray[np.bool_], times: pd.Index, cells: pd.DataFrame, report: Report) -> list[str]:
    """A column of labels, if one of its values marks a series of its own, most of whose rows clash with another's."""
    for name, column in cells.iloc[:, :64].items():
        if clashing.any() and str(name) not in (*report.columns, *report.time_columns):
            labels = pd.factorize(column.astype(str), use_na_sentinel=False)[0]
            rows, clashes = np.bincount(labels), np.bincount(labels, clashing)
            repeats = pd.MultiIndex.from_arrays([labels, pd.factorize(times)[0]]).duplicated()[clashing].any()
            if not repeats and np.any((clashes > 1) & (2 * clashes > rows)):
                return [str(name)]
    return []


def _series_keys(times: pd.Index, cells: pd.DataFrame, report: Report) -> list[str]:
    """Columns that together tell rows with one time apart, if there are any: labels first, and few values first."""
    codes = {
        str(name): pd.factorize(column.astype(str))[0]
        for name, column in cells.iloc[:, :64].items()
        if name not in report.time_columns
    }
    keys: list[str] = []
    groups = pd.factorize(times)[0]
    for name in sorted(codes, key=lambda name: (name in report.columns, codes[name].max())):
        finer = pd.factorize(groups * len(times) + codes[name])[0]
        # With a key, the rows are a grid of times and series. A measurement's values are scattered over it.
        if finer.max() > groups.max() and (
            name not in report.columns or np.median(np.bincount(codes[name])) * 4 > groups.max()
        ):
            keys, groups = [*keys, name], finer
        if groups.max() + 1 >= (1 - _FEW) * len(times):
            return keys
    return []


def _remedy(keys: list[str], cells: pd.DataFrame, report: Report) -> str:
    apart = f"{listing(keys)} tell{'s' * (len(keys) == 1)} them apart, so " if keys else ""
    if not report.file:
        combine = "or combine the rows, as in frame.groupby(level=0).sum()"
        return f"{apart}pass series={keys or ''}, select one series, {combine}"
    merge = f"or combine the rows, as with {option('duplicates', 'sum' if keys else 'mean')}"
    if not keys:
        return f"name all the columns that hold the time with time= (--time), {merge}"
    where = {name: str(cells[name].iloc[0]).strip() for name in keys}
    flags = " ".join(f"--where {shlex.quote(f'{name}={value}')}" for name, value in where.items())
    every = " ".join(f"--series {shlex.quote(name)}" for name in keys)
    return (
        f"{apart}read them all with series={keys} ({every}), choose one series with where={where} ({flags}), "
        f"add a part of the time to time= (--time), {merge}"
    )
