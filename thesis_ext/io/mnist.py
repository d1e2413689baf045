"""MNIST (LeCun, Cortes and Burges): its idx files, from a folder or from a checksummed download."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pooch
from numpy.typing import NDArray

from thesis_ext.io.atomic import StrPath

MIRRORS = ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/")
# SHA-256 of the published .gz files, in the order of `Mnist`'s fields.
CHECKSUMS = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
MAX_IDX_BYTES = 2**31
_LAYOUTS = (".", "mnist", "MNIST", "raw", "MNIST/raw", "mnist/raw")
_UNSIGNED_BYTES = b"\x00\x00\x08"


class Mnist(NamedTuple):
    """Images are uint8 of shape (count, 28, 28), with 0 for background; labels are int64 of shape (count,)."""

    train_images: NDArray[np.uint8]
    train_labels: NDArray[np.int64]
    test_images: NDArray[np.uint8]
    test_labels: NDArray[np.int64]


def read_idx(path: StrPath) -> NDArray[np.uint8]:
    """Read an idx file of unsigned bytes, gzipped or not. A foreign, damaged or huge (2 GiB) one is a `ValueError`."""
    with open(path, "rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or magic[3] == 0:
                raise ValueError(f"{path} is not an idx file of unsigned bytes: it begins with {magic!r}")
            shape = struct.unpack(f">{magic[3]}I", file.read(4 * magic[3]))
            size = math.prod(shape)
            if size > MAX_IDX_BYTES:
                raise ValueError(f"{path} declares the shape {shape}, past the limit of {MAX_IDX_BYTES:,} bytes")
            body = file.read(size + 1)
        except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged ({error})") from error
    if len(body) != size:
        fault = "is truncated" if len(body) < size else "is too long"
        raise ValueError(f"{path} {fault}: its header declares {size:,} bytes of data, in the shape {shape}")
    return np.frombuffer(body, np.uint8).reshape(shape).copy()


def load_mnist(folder: StrPath | None = None) -> Mnist:
    """Load MNIST from `folder`, or else from the user's cache, which is filled by a checksummed download.

    The four files, gzipped or not, may lie in `folder` itself, in its `mnist/`, or in torchvision's `MNIST/raw/`.
    Nothing is downloaded when a folder is given. Raises `OSError` if the files cannot be had, and `ValueError` if
    they are damaged.
    """
    paths = _download() if folder is None else _find(Path(folder).expanduser())
    return Mnist(*_read_split(*paths[:2]), *_read_split(*paths[2:]))


def _read_split(image_path: Path, label_path: Path) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    images, labels = read_idx(image_path), read_idx(label_path)
    if images.shape[1:] != (28, 28):
        raise ValueError(f"{image_path} should hold 28 × 28 images, but has the shape {images.shape}")
    if labels.shape != images.shape[:1] or labels.max(initial=0) > 9:
        raise ValueError(f"{label_path} should hold one digit for each of the {len(images):,} images in {image_path}")
    return images, labels.astype(np.int64)


def _locate(folder: Path, name: str) -> Path | None:
    # Some unpackers and copies spell the names "train-images.idx3-ubyte".
    candidates = (folder / spelling for spelling in (name, f"{name}.gz", name.replace("-idx", ".idx")))
    return next((path for path in candidates if path.is_file()), None)


def _find(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder; give the folder that holds the four MNIST files")
    layouts = [{name: _locate(folder / layout, name) for name in CHECKSUMS} for layout in _LAYOUTS]
    best = max(layouts, key=lambda found: sum(path is not None for path in found.values()))
    if missing := [f"{name}.gz" for name, path in best.items() if path is None]:
        raise FileNotFoundError(f"{folder} lacks {', '.join(missing)} (looked in it, in mnist/ and in MNIST/raw/)")
    return [path for path in best.values() if path is not None]


def _download() -> list[Path]:
    cache = Path(pooch.os_cache("thesis-ext")) / "mnist"
    # A file reaches the cache only once its checksum has passed, or from the user, who may have repacked it.
    return [_locate(cache, name) or _fetch(name, cache) for name in CHECKSUMS]


def _fetch(name: str, cache: Path) -> Path:
    failures = []
    for mirror in MIRRORS:
        try:
            return Path(pooch.retrieve(f"{mirror}{name}.gz", f"sha256:{CHECKSUMS[name]}", f"{name}.gz", cache))
        except ValueError:
            failures.append(f"{mirror}: wrong checksum")
        except OSError as error:
            failures.append(f"{mirror}: {type(error).__name__}")
    raise OSError(
        f"could not download MNIST ({'; '.join(failures)}). Put {', '.join(f'{file}.gz' for file in CHECKSUMS)} "
        f"in {cache}, or name the folder that holds them with --data"
    )
