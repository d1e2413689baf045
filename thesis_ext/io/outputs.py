"""Which files a command may replace: one policy for all of them."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from thesis_ext.io.atomic import target_of


def check_outputs(
    outputs: Iterable[Path], inputs: Iterable[Path | None] = (), is_result: Callable[[Path], bool] | None = None
) -> None:
    """Raise OSError now, before any work is done, for an output that cannot be written or must not be replaced.

    No input is ever replaced, under any of its names. Where the command names the files and the user only their
    folder, nothing is replaced but an earlier result, which `is_result` recognises.
    """
    sources = [path for given in inputs if given for path in (given, Path(os.path.expanduser(given))) if path.exists()]
    for output in outputs:
        target = target_of(output)
        folder = next(parent for parent in target.parents if parent.exists())
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(f"the folder {folder} cannot be written to")
        if not target.exists():
            continue
        for source in filter(target.samefile, sources):
            raise FileExistsError(f"the output {output} would overwrite the input {source}; choose another output")
        if is_result and target.stat().st_size and not is_result(Path(os.path.realpath(output.parent), output.name)):
            raise FileExistsError(
                f"{output} is not the result of an earlier run, and would be overwritten; "
                "move it, or choose another output folder"
            )
