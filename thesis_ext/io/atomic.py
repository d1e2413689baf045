"""Writing files whole or not at all, and several of them together or not at all."""

import os
import secrets
import shutil
import signal
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def target_of(path: StrPath) -> Path:
    """The file that writing to `path` makes or replaces, with links followed. Raises OSError if there can be none."""
    target = Path(os.path.realpath(path))
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return target
    except NotADirectoryError:
        raise NotADirectoryError(f"{path} cannot be written: it needs a folder where there is a file") from None
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(f"{path} is a folder, where a file must be written")
    if not stat.S_ISREG(mode):
        raise OSError(f"{path} is not a regular file, so it cannot be replaced")
    return target


@contextmanager
def atomic_path(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path with the same name, and move it over `path` if the block succeeds.

    Missing folders are made, a link is written through, and a file that is replaced keeps its permissions.
    """
    with atomic_paths([path]) as (temporary,):
        yield temporary


@contextmanager
def atomic_paths(paths: Sequence[StrPath], stale: Sequence[Path] = ()) -> Iterator[list[Path]]:
    """`atomic_path` for files that belong together: all are replaced and the `stale` ones removed, or nothing is."""
    targets = [target_of(path) for path in paths]
    with _unwinding_on_signals(), ExitStack() as cleanup:
        temporaries = [_scratch(target, cleanup) / Path(path).name for path, target in zip(paths, targets, strict=True)]
        yield temporaries
        for temporary, target in zip(temporaries, targets, strict=True):
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
        with ExitStack() as undo:
            for target in [*targets, *stale] if len(targets) + len(stale) > 1 else []:
                if target.exists():
                    backup = shutil.copy2(target, _scratch(target, cleanup), follow_symlinks=False)
                    undo.callback(os.replace, backup, target)
                else:
                    undo.callback(target.unlink, missing_ok=True)
            for temporary, target in zip(temporaries, targets, strict=True):
                temporary.replace(target)
            for path in stale:
                path.unlink(missing_ok=True)
            undo.pop_all()


def _scratch(target: Path, cleanup: ExitStack) -> Path:
    """A hidden folder beside `target`. A file there can have its final name, which an archive records."""
    folder = target.with_name(f".partial-{secrets.token_hex(6)}")
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Turn the signals that would end the process on the spot into SystemExit, so that it cleans up first."""

    def leave(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # A second one must not cut the cleanup short.
        raise SystemExit(128 + number)

    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, leave)
        yield
