"""The package's one plot style. Figures never touch pyplot, and leave matplotlib's settings as they were."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from thesis_ext.io.atomic import StrPath, atomic_path

# Okabe and Ito's colours, which colour-blind readers can tell apart; "C0" to "C6" name them inside `figure`.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "font.size": 10,
    "grid.alpha": 0.25,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "lines.markersize": 4,
}


@contextmanager
def figure(path: StrPath, size: tuple[float, float] = (7.0, 4.2)) -> Iterator[Figure]:
    """Yield an empty figure of `size` inches, and save it atomically if the block succeeds.

    Pass `parse_math=False` with any text of the user's, so that a `$` in it stays text.
    """
    with matplotlib.rc_context(_STYLE):
        canvas = Figure(figsize=size, layout="constrained")
        yield canvas
        with atomic_path(path) as temporary:
            canvas.savefig(temporary, dpi=150)
