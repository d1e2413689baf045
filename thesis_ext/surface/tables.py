"""A table on its way through a fitted surface: read as the fit's table was, and written back with few changes."""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from thesis_ext.io.columns import find_column, fold
from thesis_ext.io.options import TableOptions, check_options
from thesis_ext.io.reader.cells import Cells, read_cells
from thesis_ext.io.reader.measurements import read_numbers
from thesis_ext.io.reader.time_columns import numeric_time_columns
from thesis_ext.io.report import Report
from thesis_ext.io.table import Table, naming_file

_PLAIN_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"


def gap_rules(table: Table, reading: dict[str, Any]) -> dict[str, Any]:
    """What meant "no value" in the table that a model is fitted on, as plain values for the model's file."""
    frame = table.frame
    columns = {
        name: {"codes": table.report.missing_codes.get(name, []), "range": frame[name].agg(["min", "max"]).tolist()}
        for name in table.numeric
    }
    return {"missing": list(reading.get("missing", ())), "keep": list(reading.get("keep", ())), "columns": columns}


@dataclass(frozen=True)
class Sheet:
    """Every cell as the file's own `text`, and the model's columns as `numbers`."""

    text: pd.DataFrame
    numbers: pd.DataFrame
    report: Report

    @classmethod
    def read(cls, path: Path, reading: dict[str, Any], columns: list[str] | None, rules: dict[str, Any]) -> "Sheet":
        """Read `columns` as numbers, or else all that hold them. A few rows are poor evidence, so `gap_rules` hold."""
        keep = reading.get("keep", [])
        missing = [word for word in rules.get("missing", ()) if pd.to_numeric(word, errors="coerce") not in keep]
        merged = {"missing": [*missing, *reading.get("missing", ())], "keep": [*rules.get("keep", ()), *keep]}
        options = cast(TableOptions, reading | merged | ({"numeric": columns} if columns else {}))
        check_options(options, TableOptions)
        with naming_file(path):
            cells = read_cells(path, options, keep_empty_rows=True)
            if columns:
                wanted = {name if name in cells.columns else find_column(cells.columns, name) for name in columns}
                cells.report.left_out |= {name: "not in the model" for name in cells.columns if name not in wanted}
            else:
                cells.report.left_out |= dict.fromkeys(numeric_time_columns(cells), "times")
            numbers, report = _read_as_fitted(cells, options, merged["keep"], rules.get("columns", {}))
        return cls(pd.DataFrame(cells.columns), numbers, report)

    def with_numbers(self, numbers: pd.DataFrame) -> pd.DataFrame:
        """The table with these columns for its own. A plain number that has not changed keeps its digits."""
        table = self.text.copy(deep=False)
        for name, values in numbers.items():
            text = table[name]
            plain = text.where(text.str.fullmatch(_PLAIN_NUMBER), "nan").to_numpy(object).astype(float)
            same = plain == values.to_numpy()
            table[name] = np.where(same, text.to_numpy(object), values.to_numpy(object)) if same.any() else values
        return table

    def with_added(self, answers: pd.DataFrame) -> pd.DataFrame:
        """The table and then `answers`. If it has a column "score" already, the new one is "score (2)"."""
        taken, names = set(map(fold, self.text.columns)), []
        for name in answers.columns:
            spellings = [name, *(f"{name} ({number + 2})" for number in range(len(taken)))]
            names.append(next(spelling for spelling in spellings if fold(spelling) not in taken))
        return pd.concat([self.with_numbers(self.numbers), answers.set_axis(names, axis=1)], axis=1)


def _read_as_fitted(
    cells: Cells, options: TableOptions, keep: list[float], fitted: dict[str, Any]
) -> tuple[pd.DataFrame, Report]:
    """The fit's missing codes are codes here too, and a number within the fit's range is data."""

    def read(kept: list[float]) -> tuple[dict[str, Any], Report]:
        fresh = replace(cells, report=deepcopy(cells.report))
        return read_numbers(fresh, {**options, "keep": kept}, is_series=False), fresh.report

    numbers, report = read(keep)
    folded, codes, mistaken = {fold(name): rule for name, rule in fitted.items()}, {}, []
    for name in numbers:
        rule = fitted.get(name) or folded.get(fold(name), {"codes": [], "range": [np.inf, -np.inf]})
        (low, high), found = rule["range"], report.missing_codes.get(name, [])
        codes[name] = sorted(code for code in {*found, *rule["codes"]} if code not in keep and not low <= code <= high)
        mistaken += [code for code in found if code not in codes[name]]
    if mistaken:
        numbers, report = read([*keep, *mistaken])
    for name, values in numbers.items():
        if present := [code for code in codes[name] if code in values]:
            values[np.isin(values, present)] = np.nan
            report.missing_codes.setdefault(name, []).extend(present)
            report.missing[name] = int(np.isnan(values).sum())
    return pd.DataFrame(numbers), report
