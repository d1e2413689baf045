"""Finding a column by the name a person types."""

import difflib
import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from typing import TypeVar

Label = TypeVar("Label", bound=Hashable)
_MOST_LISTED = 20


def fold(name: object) -> str:
    """A name without its case, padding and Unicode spelling, or the apostrophe that `write_csv` may put before it."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().lstrip("'").split())


@lru_cache(maxsize=1 << 16)
def words_of(name: str) -> str:
    """A name as lower-case words with one space between them: "order id" for `OrderID` and for `order_id`."""
    return " ".join(re.findall(r"[^\W_]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))))


def listing(names: Iterable[object]) -> str:
    """Quoted names for a message; a long list is cut short."""
    names = list(names)
    rest = len(names) - _MOST_LISTED
    return ", ".join(repr(name)[:200] for name in names[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")


def find_columns(columns: Iterable[Label], names: Iterable[object]) -> list[Label]:
    """`find_column` for each of `names`, in time that grows with their number if they are spelt exactly."""
    exact = {label: label for label in columns}
    return [exact[name] if name in exact else find_column(exact, name) for name in names]


def find_column(
    columns: Iterable[Label], name: object, left_out: Mapping[str, str] | None = None, what: str = "column"
) -> Label:
    """The one of `columns` that `name` means, whatever its case or padding. An exact match wins.

    Raises ValueError if there is none or several. The message suggests the nearest name, or gives the reason
    from `left_out` (see `Report.left_out`) if the column is in the file but was not read as numbers.
    """
    labels = list(columns)
    matches = [label for label in labels if label == name] or [label for label in labels if fold(label) == fold(name)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise ValueError(f"{name!r} matches several {what}s: {listing(matches)}; give one name exactly")
    for label, reason in (left_out or {}).items():
        if fold(label) == fold(name):
            advice = "if it holds them, name it with numeric= (--numeric)"
            raise ValueError(f"column {label!r} was not read as numbers: {reason}; {advice}")
    folded = {fold(label): label for label in labels}
    near = [key for key in folded if key.startswith(fold(name))] or difflib.get_close_matches(fold(name), folded, 1)
    suggestion = f" (did you mean {folded[near[0]]!r}?)" if near else ""
    raise ValueError(f"there is no {what} {name!r}{suggestion}; the {what}s are {listing(labels)}")
