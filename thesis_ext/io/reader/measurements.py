"""Choosing the columns that hold measurements, and reading them as numbers: one rule for files and DataFrames."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from thesis_ext.io.columns import find_columns, listing, words_of
from thesis_ext.io.options import Markers, TableOptions, as_list, as_numbers, markers_by_column, option
from thesis_ext.io.reader.layout import Kind, kind_of
from thesis_ext.io.reader.numbers import NUMBER_TYPES, TEXT, NumberColumn, has_mark, sample_of
from thesis_ext.io.reader.sentinels import find_sentinels, spellings
from thesis_ext.io.reader.time_columns import numeric_time_columns
from thesis_ext.io.report import Report, cell_error

_IDENTIFIER = re.compile(r"(?:.* )?(?:id|uuid|zip|zip ?code|post(?:al)? ?code|phone (?:no|number)|sku|fips)|id .*")
_ZERO_PADDED = re.compile(r"\s*0\d+\s*")
_COUNTER = re.compile(r"nr|num|number|index|idx|row|row number|record|instant|(?:.* )?no")


def read_numbers(
    cells: pd.DataFrame, report: Report, options: TableOptions, is_series: bool, decimals: Collection[str] = ()
) -> pd.DataFrame:
    """The measurements as float64. The report learns what was read as missing, and why each other column is left out.

    In a series, a column of True and False, or of yes and no, is an input. Elsewhere it is a label, as is 007.
    `decimals` are cells such as 1.234 whose mark is known to be a decimal mark.
    """
    if decimals:  # With a fourth decimal, they cannot be taken for thousands.
        cells = cells.apply(lambda column: column.mask(column.isin(decimals), column + "0"))
    markers = markers_by_column(options.get("missing"), list(cells.columns))
    columns = _measurements(cells, report, options, markers, is_series)
    marks = _decimal_marks(cells, columns, report, options.get("decimal"))
    numbers = {name: column.values(marks.get(name, ".")) for name, column in columns.items()}
    infinite = [name for name, column in columns.items() if any("inf" in s.lower() for s in column.shapes)]
    for name, values in numbers.items():
        if report.file and (is_infinite := np.isinf(values)).any():  # A DataFrame's are left for the model to judge.
            values[is_infinite] = np.nan
            infinite.append(name)
    _blank(numbers, markers, report.notes, "as asked")
    found = find_sentinels(numbers, options.get("keep"), report.warnings)
    _blank(numbers, found, report.warnings, "being a sentinel; if it is data, name it with keep= (--keep)")
    report.markers = {name: both for name in numbers if (both := markers[name] + found.get(name, []))}
    report.missing = {name: count for name, values in numbers.items() if (count := int(np.isnan(values).sum()))}
    report.columns = list(numbers)
    report.notes += [f"{name!r} is in {column.units[0]}" for name, column in columns.items() if column.units]
    if infinite:
        report.warnings.append(f"infinite values were read as missing in {listing(infinite)}")
    return pd.DataFrame(numbers, cells.index, copy=False)


def _blank(numbers: Mapping[str, NDArray[np.float64]], markers: Markers, messages: list[str], why: str) -> None:
    names: dict[float, list[str]] = {}
    for name, values in numbers.items():
        for number in as_numbers(markers.get(name)):
            if (marked := np.isin(values, list(spellings(number)))).any():
                values[marked] = np.nan
                names.setdefault(number, []).append(name)
    messages += [f"{number:.10g} was read as missing in {listing(names[number])}, {why}" for number in sorted(names)]


def _measurements(
    cells: pd.DataFrame, report: Report, options: TableOptions, markers: Markers, is_series: bool
) -> dict[str, NumberColumn]:
    only, forced, ignored = (
        find_columns(cells.columns, as_list(options.get(key))) for key in ("columns", "numeric", "ignore")
    )
    left_out, wanted, columns = report.left_out, {*only, *forced}, {}
    if only:
        left_out |= {name: "not used" for name in cells.columns if name not in left_out}
    elif not is_series:
        left_out |= dict.fromkeys(numeric_time_columns(cells), "times")
    left_out |= dict.fromkeys(ignored, "ignored on request")
    for name in cells.columns:
        reason = None if name in wanted else left_out.get(name) or _why_not_numbers(cells[name])
        if not reason:
            # A marker such as -99.9 is a word too, since its point may not be the column's decimal mark.
            words = [str(each).strip().lower() for each in markers[name] if isinstance(each, str) or each % 1]
            column = NumberColumn(cells[name], words, truths=is_series or name in wanted)
            reason = None if name in wanted else _why_not_measured(name, column, is_series)
        if reason:
            left_out[name] = reason
        elif column.texts:
            row = int(column.where(column.texts.__contains__).argmax())
            advice = f"if it means 'no value', pass {option('missing', str(cells[name].iloc[row]).strip()[:60])}"
            if not column.numbers and not column.truths:
                advice = "give a category as one column of yes and no, or of 1 and 0, for each of its values"
            raise cell_error(cells[name], row, f"is not a number; {advice}, or else leave the column out (--ignore)")
        else:
            left_out.pop(name, None)
            columns[name] = column
    return columns


def _why_not_numbers(cells: pd.Series) -> str | None:
    """What a column's type shows, or a sample of a long one: free text has too many shapes to look at each."""
    kind = pd.api.types.infer_dtype(cells)
    if kind not in (*NUMBER_TYPES, "string", "mixed", "mixed-integer", "boolean"):
        return f"it holds {kind} values"
    kinds = [] if kind in NUMBER_TYPES or len(cells) < 1000 else [kind_of(cell) for cell in set(sample_of(cells))]
    return None if Kind.NUMBER in kinds or len(kinds) < 20 else "times" if Kind.TIME in kinds else "text"


def _why_not_measured(name: str, column: NumberColumn, is_series: bool) -> str | None:
    """Why a column holds no measurements. One that is numbers but for a few stray cells does hold them."""
    text = column.cells[column.where(column.texts.__contains__)].astype(str) if column.texts else pd.Series(dtype=str)
    if not column.numbers and not column.truths:
        return "empty" if text.empty else "times" if kind_of(text.iloc[0]) is Kind.TIME else "text"
    if _is_identifier(name, column) or (not is_series and any(map(_ZERO_PADDED.fullmatch, column.numbers))):
        return "identifiers"
    if len(column.units) > 1:
        return f"mixed units: {listing(column.units)}"
    if text.empty:
        return None
    numbers = column.cells[column.where({*column.numbers, *column.truths}.__contains__)]
    is_stray = len(numbers) >= 19 * len(text) or text.nunique() < min(4, numbers.nunique())
    return None if is_stray else f"text such as {text.iloc[0][:30]!r}"


def _is_identifier(name: str, column: NumberColumn) -> bool:
    """Whether whole numbers are labels: by their name, type or length, or by counting the rows."""
    words, cells = words_of(name), column.cells
    if column.is_typed:
        is_label = cells.dtype.kind in "iu" and cells.min() >= 10**15  # Too long for a float.
    else:  # A DataFrame holds nothing but digits as text only on purpose.
        digits = (
            r"\d{16,}" if cells.dtype == TEXT or column.texts or len(column.shapes) > len(column.numbers) else r"\d+"
        )
        is_label = bool(column.numbers) and all(re.fullmatch(digits, shape) for shape in column.numbers)
    if is_label or not (_IDENTIFIER.fullmatch(words) or _COUNTER.fullmatch(words) or name in ("#", "Unnamed: 0")):
        return is_label
    if column.units or not column.marks or np.any(np.modf(values := column.values(max(column.marks)))[0] > 0):
        return False
    if _IDENTIFIER.fullmatch(words):
        return True
    if name == "Unnamed: 0":  # The index of a pandas frame, in any order.
        return cells.is_unique
    steps = np.diff(values)  # "index" and "number" may also name a price index, or a count that only grows.
    return bool(np.all(steps == 1) if words in ("index", "number") else np.all(steps > 0) or np.all(steps < 0))


def _decimal_marks(
    cells: pd.DataFrame, columns: dict[str, NumberColumn], report: Report, given: str | None
) -> dict[str, str]:
    """Each column's decimal mark. Where its own cells allow both, as 1,234 does, the other columns decide."""
    for column in columns.values():
        if given not in column.marks if given else not column.marks:
            misfits = {m: column.where({s: m not in n.marks for s, n in column.numbers.items()}.get) for m in ".,"}
            mark = given or min(".,", key=lambda mark: misfits[mark].sum())
            problem = f"is not a number if the decimal mark is {mark!r}, as "
            problem += "decimal (--decimal) says" if given else "in the column's other cells"
            raise cell_error(column.cells, misfits[mark].argmax(), problem)
    marks = {name: given or min(column.marks) for name, column in columns.items() if given or len(column.marks) == 1}
    evidence = set(marks.values())
    for name, column in columns.items():
        if name not in marks and any(map(has_mark, column.numbers)):
            marks[name] = min(evidence) if len(evidence) == 1 else _likely_mark(cells, column, report.separator)
    if "," in marks.values():
        report.notes.append("the decimal mark is a comma")
    return marks


def _likely_mark(cells: pd.DataFrame, column: NumberColumn, separator: str) -> str:
    """The decimal mark of a column in which each mark has three digits after it, with no help from other columns."""
    marked = column.where(lambda shape: shape in column.numbers and has_mark(shape))
    row = int(marked.argmax())
    seen, usual = "." if "." in str(column.cells.iloc[row]) else ",", "," if separator == ";" else "."
    # 987 beside 1,234 speaks for a thousands mark, unless so few have one that they may be 1,234 by chance.
    bare = np.abs(column.values(seen)[~marked])
    hundreds = np.any(bare >= 100) and not np.any(bare >= 1000)
    if seen != usual and hundreds and (separator == "," or marked.sum() >= 5):
        return usual
    dotted_dates = any(re.match(r"\d\d?\.\d\d?\.\d\d", str(cell)) for cell in cells.iloc[row, :20])
    if seen == usual == "." and not (hundreds or dotted_dates or "€" in column.units):
        return "."
    if seen == "," and column.units in (["$"], ["£"]):
        return "."
    choices = f"pass {option('decimal', '.')} or {option('decimal', ',')}"
    raise cell_error(column.cells, row, f"could have a decimal mark or a thousands mark; {choices}")
