import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest

from thesis_ext.io import mnist
from thesis_ext.io.mnist import load_mnist, read_idx

RNG = np.random.default_rng(0)
ARRAYS = [RNG.integers(0, top, shape, np.uint8) for n in (5, 3) for top, shape in ((256, (n, 28, 28)), (10, n))]


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_set(folder, packed=True, arrays=ARRAYS):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(mnist.CHECKSUMS, arrays, strict=True):
        (folder / (name + ".gz" * packed)).write_bytes(gzip.compress(idx(array)) if packed else idx(array))


def assert_loaded(data):
    for found, expected in zip(data, ARRAYS, strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server whose second mirror has the files; yields their folder."""
    served = tmp_path / "site" / "good"
    write_set(served)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        sums = {name: hashlib.sha256((served / f"{name}.gz").read_bytes()).hexdigest() for name in mnist.CHECKSUMS}
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(mnist, "MIRRORS", (f"{root}/gone/", f"{root}/good/"))
        monkeypatch.setattr(mnist, "CHECKSUMS", sums)
        monkeypatch.setattr(mnist.pooch, "os_cache", lambda name: tmp_path / "cache")
        yield served
        server.shutdown()


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("layout", [".", "mnist", "MNIST/raw"])
def test_folder_layouts(tmp_path, layout, packed):
    write_set(tmp_path / layout, packed)
    assert_loaded(load_mnist(tmp_path))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an idx file"),
        (b"<html>404</html>", "not an idx file"),
        (idx(ARRAYS[0])[:9], "truncated"),
        (idx(ARRAYS[0])[:-1], "truncated"),
        (gzip.compress(idx(ARRAYS[0]))[:-20], "truncated"),
        (idx(ARRAYS[0]) + b"x", "too long"),
        (b"\0\0\x08\x02" + b"\xff" * 8, "past the limit"),
    ],
    ids=range(7),
)
def test_bad_files_are_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_idx(tmp_path / "file")


def test_missing_and_mismatched_files_are_named(tmp_path):
    write_set(tmp_path, arrays=[ARRAYS[0], ARRAYS[3], *ARRAYS[2:]])
    with pytest.raises(ValueError, match="one digit for each of the 5 images"):
        load_mnist(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks t10k-labels-idx1-ubyte\.gz \("):
        load_mnist(tmp_path)


def test_download_falls_back_to_the_next_mirror_and_is_cached(mirror):
    assert_loaded(load_mnist())
    for path in mirror.iterdir():
        path.unlink()
    assert_loaded(load_mnist())


def test_failed_download_keeps_nothing_and_says_where_the_files_go(mirror, tmp_path):
    (mirror / "train-images-idx3-ubyte.gz").write_bytes(b"other")
    cache = tmp_path / "cache" / "mnist"
    with pytest.raises(OSError, match="wrong checksum") as failure:
        load_mnist()
    assert str(cache) in str(failure.value)
    assert not list(cache.iterdir())
    write_set(cache, packed=False)
    assert_loaded(load_mnist())


def test_real_files(data_dir):
    data = load_mnist(data_dir)
    assert hashlib.md5(idx(data.train_images)).hexdigest() == "6bbc9ace898e44ae57da46a324031adb"
    assert data.test_labels[:5].tolist() == [7, 2, 1, 0, 4]
