"""Numbers in a DataFrame that stand for "no value", such as -9999. They are judged by the file reader's rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.columns import fold, listing
from thesis_ext.io.reader.missing_codes import find_missing_codes


@dataclass(frozen=True)
class Codes:
    """What is settled before a frame is read. A few newer rows are poor evidence, so the fit's findings hold."""

    keep: Sequence[float] = ()  # Data, on the user's word.
    fitted: Mapping[str, Sequence[float]] = field(default_factory=dict)  # The codes that the fit found in each column.
    ranges: Mapping[str, Sequence[float]] = field(default_factory=dict)  # Its least and greatest value in each column.

    def blank(self, numbers: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, list[float]]]:
        """`numbers` with NaN for each code, and the codes of each column that has any."""
        columns = {str(name): _as_written(column.to_numpy()) for name, column in numbers.items()}
        detected = find_missing_codes(columns, self.keep)
        fitted, ranges = ({fold(name): each[name] for name in each} for each in (self.fitted, self.ranges))
        numbers, found = numbers.copy(), {}
        for name, values in columns.items():
            low, high = ranges.get(fold(name), (np.inf, -np.inf))
            suspects = {*detected.get(name, ()), *fitted.get(fold(name), ())} - set(self.keep)
            if codes := sorted(code for code in suspects if not low <= code <= high and code in values):
                numbers.loc[np.isin(values, codes), name] = np.nan
                found[name] = codes
        return numbers, found


def describe_codes(found: Mapping[str, Sequence[float]]) -> list[str]:
    """One sentence for each code that `Codes.blank` found."""
    return [
        f"{code:.10g} was read as missing in {listing(name for name in found if code in found[name])}; "
        f"if it is data, fit a Forecaster with keep={code:.10g}"
        for code in sorted(set().union(*found.values()))
    ]


def _as_written(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Undo single precision at both extremes, where codes lie: it turns -999.9 into -999.90002."""
    written = values.copy()
    for extreme in (np.fmin.reduce(values, initial=0), np.fmax.reduce(values, initial=0)):
        whole = 2**24 < abs(extreme) <= 2**32  # The limits of integer types, which must keep every digit.
        if abs(extreme) <= np.finfo(np.float32).max and np.float32(extreme) == extreme and not whole:
            written[values == extreme] = float(str(np.float32(extreme)))
    return written
