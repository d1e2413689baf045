import gzip
import os
import re
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import safetensors.torch
import torch

from thesis_ext.io import model_file
from thesis_ext.io.atomic import atomic_path, atomic_paths
from thesis_ext.io.csv_writer import write_csv
from thesis_ext.io.outputs import check_outputs


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_replaced_file_keeps_its_links_and_permissions(tmp_path):
    path, link = tmp_path / "a.txt", tmp_path / "link.txt"
    path.write_text("old")
    path.chmod(0o600)
    link.symlink_to(path)
    with atomic_path(link) as temporary:
        temporary.write_text("new")
    assert link.is_symlink()
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_files_are_replaced_together_or_not_at_all(tmp_path, monkeypatch, failing):
    paths, stale = [tmp_path / name for name in "abc"], tmp_path / "stale"
    for path in (paths[0], paths[2], stale):
        path.write_text("old")

    def write():
        with atomic_paths(paths, [stale]) as temporaries:
            for temporary in temporaries:
                temporary.write_text("new")
        return {path.name: path.read_text() for path in tmp_path.iterdir()}

    def replace(source, target):
        if target == paths[failing]:
            raise OSError("the disk is full")
        os.replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Path, "replace", replace)
        write()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(["a", "c", "stale"], "old")
    assert write() == dict.fromkeys("abc", "new")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_partial_file(tmp_path, number):
    (tmp_path / "a").write_text("old")
    program = f"""
import signal, sys
from thesis_ext.io.atomic import atomic_path
signal.signal({int(number)}, signal.SIG_DFL)
with atomic_path(sys.argv[1]) as temporary:
    temporary.write_text("half")
    signal.raise_signal({int(number)})
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "a"]).returncode == 128 + number
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}


def test_writing_leaves_the_signal_handlers_as_they_were(tmp_path):
    before = signal.getsignal(signal.SIGTERM)
    write_csv(pd.DataFrame({"x": [1]}), tmp_path / "out.csv")
    assert signal.getsignal(signal.SIGTERM) is before


def test_an_archive_holds_the_file_under_its_own_name(tmp_path):
    for suffix in ("zip", "gz"):
        write_csv(pd.DataFrame({"x": [1]}), tmp_path / f"out.csv.{suffix}")
    assert zipfile.ZipFile(tmp_path / "out.csv.zip").namelist() == ["out.csv"]
    packed = (tmp_path / "out.csv.gz").read_bytes()
    assert (packed[10:18], gzip.decompress(packed)) == (b"out.csv\0", b"x\r\n1\r\n")


@pytest.mark.parametrize("given", ["in.csv", "~/in.csv", "soft.csv"])
@pytest.mark.parametrize("output", ["./in.csv", "new/../in.csv", "soft.csv", "hard.csv", "here/new/../in.csv"])
def test_no_name_of_an_input_can_be_an_output(tmp_path, monkeypatch, given, output):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("in.csv").write_text("x")
    Path("soft.csv").symlink_to("in.csv")
    Path("hard.csv").hardlink_to("in.csv")
    Path("here").symlink_to(".")
    with pytest.raises(FileExistsError, match="would overwrite the input"):
        check_outputs([Path(output)], [Path(given)])
    assert not Path("new").exists()


def test_a_change_to_any_byte_of_a_model_is_refused(tmp_path):
    model_file.save_model(path := tmp_path / "m", "Toy", {"w": torch.arange(3.0)}, {"size": 3})
    saved = path.read_bytes()
    for place in range(len(saved)):
        path.write_bytes(saved[:place] + bytes([saved[place] ^ 3]) + saved[place + 1 :])
        with pytest.raises(ValueError, match=re.escape(str(path))):
            model_file.load_model(path, "Toy")


def test_a_model_comes_back_whole(tmp_path):
    weight = torch.arange(6.0).view(2, 3)
    model_file.save_model(tmp_path / "m", "Toy", {"w": weight, "wt": weight.T}, {"name": "é", "sizes": [1, 2]})
    tensors, settings = model_file.load_model(tmp_path / "m", "Toy")
    assert torch.equal(tensors["w"], weight) and torch.equal(tensors["wt"], weight.T)
    assert settings == {"name": "é", "sizes": [1, 2]}


def test_other_files_are_refused_by_name(tmp_path, monkeypatch):
    path = tmp_path / "m"
    for content in (b"", b"not a model", safetensors.torch.save({"w": torch.ones(1)})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a thesis-ext model file"):
            model_file.load_model(path, "Toy")
    model_file.save_model(path, "Toy", {}, {})
    with pytest.raises(ValueError, match="holds a Toy, not a Forecaster"):
        model_file.load_model(path, "Forecaster")
    monkeypatch.setattr(model_file, "FORMAT_VERSION", 0)
    with pytest.raises(ValueError, match="upgrade thesis-ext"):
        model_file.load_model(path, "Toy")
