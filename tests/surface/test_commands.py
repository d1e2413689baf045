"""`fit`, `project`, `demo` and `info`, as typed."""

import gzip
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from thesis_ext import SurfaceModel
from thesis_ext._ops.native import native
from thesis_ext.cli import app, main

QUICK = "--hidden-sizes 32 --epochs 2"


def run(line):
    result = CliRunner().invoke(app, line, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def folder(tmp_path, monkeypatch, model, sensors):
    """The working folder, with a model, and a table with gaps as a European spreadsheet saves it."""
    monkeypatch.chdir(tmp_path)
    table = sensors(60, seed=1).assign(site=["=1+1", "007", "a;b"] * 20)
    table.loc[5, "heat"] = table.loc[9, "flow"] = np.nan
    table.iloc[:, ::-1].to_csv("table.csv", sep=";", decimal=",", index=False)
    model.save("model")
    return table.iloc[:, ::-1]


def test_fit_on_a_table_gives_the_model_that_python_does(folder):
    assert "6 numeric columns" in run(f"fit table.csv -o new --latent-dim 2 {QUICK}")
    expected = SurfaceModel(2, (32,), 2).fit(folder)
    np.testing.assert_allclose(SurfaceModel.load("new").transform(folder), expected.transform(folder), atol=1e-4)


@pytest.mark.parametrize("answer", ["points", "imputed"])
def test_project_passes_text_and_times_through(folder, model, answer):
    run(f"project model table.csv -o out.csv --write {answer}")
    out = pd.read_csv("out.csv", dtype={"site": str})
    assert list(out) == list(folder)
    assert out["site"].tolist()[:3] == ["'=1+1", "007", "a;b"]
    assert out["time"].tolist() == folder["time"].astype(str).tolist()
    expected = model.project(folder) if answer == "points" else model.impute(folder)
    np.testing.assert_allclose(out[model.columns_], expected[model.columns_], rtol=1e-12)


def test_scores_and_latents_are_added_to_the_table(folder, model):
    flagged = (model.predict(folder) == -1).sum()
    assert f": {flagged} (" in run("project model table.csv -o scores.csv --write scores")
    scores = pd.read_csv("scores.csv")
    assert list(scores) == [*folder, "score", "flagged", "column"] and scores["flagged"].sum() == flagged
    run("project model scores.csv -o latents.csv --write latents")
    np.testing.assert_allclose(pd.read_csv("latents.csv")[["latent 1", "latent 2"]], model.transform(folder), atol=1e-6)


def test_counts_are_filled_as_integers_and_categories_are_not_called_left_out(folder, sensors):
    table = sensors(100, seed=0).drop(columns="time")
    table["count"] = (10 * table["flow"]).round().astype("Int64").mask(table.index < 5)
    table.to_csv("counts.csv", index=False)
    for line in (f"fit counts.csv -o new {QUICK}", "project new counts.csv -o out.csv --write imputed"):
        output = run(line)
        assert re.search("left out +none", output) and "read as categories: 'site'" in output
    assert pd.read_csv("out.csv")["count"].dtype == int


def test_cells_that_are_not_answered_keep_their_text(folder):
    header = "flow,strain,pressure,clock,load,heat,Score,serial,fee"
    rows = ["0.50,0,1038,1000000000,,0.25,7,12345678901234567891,$3.30", "0.10,0,1020,1000000000,1986,0,-999,5,ask"]
    Path("typed.csv").write_text("\n".join([header, *rows]))
    run("project model typed.csv -o out.csv --write imputed")
    cells = [line.split(",") for line in Path("out.csv").read_text().splitlines()]
    assert float(cells[1][4]) == pytest.approx(8400, rel=0.1)
    cells[1][4] = ""
    assert [",".join(row) for row in cells] == [header, *rows]
    run("project model typed.csv -o out.csv --write scores")
    lines = Path("out.csv").read_text().splitlines()
    assert lines[0] == f"{header},score (2),flagged,column"
    assert [line.rsplit(",", 3)[0] for line in lines[1:]] == rows


def test_project_reads_gaps_as_the_fit_did(folder):
    a = np.linspace(1, 3, 200)
    table = pd.DataFrame({"a": a, "b": 2 * a, "c": 3 * a, "balance": -1000 * a + 500}).round(2).astype(object)
    table.loc[3, "a"], table.loc[4, "b"], table.loc[5:9, "c"] = "ERR", 0, -200
    table.to_csv("coded.csv", index=False)
    run(f"fit coded.csv -o coded --missing ERR --missing 0 {QUICK}")
    Path("few.csv").write_text("a,b,c,balance\nERR,3,4.5,-999\n1.5,0,4.5,-998\n1.5,3,-200,-997\n")
    assert "-200 was read as missing in 'c'" in run("project coded few.csv -o out.csv --write imputed")
    out = pd.read_csv("out.csv")
    assert out["balance"].tolist() == [-999, -998, -997]
    np.testing.assert_allclose(out[["a", "b", "c"]], [[1.5, 3, 4.5]] * 3, rtol=0.1)
    run("project coded few.csv -o out.csv --write imputed --keep 0 --keep -200")
    assert pd.read_csv("out.csv").to_numpy()[[1, 2], [1, 2]].tolist() == [0, -200]


def test_fit_reports_each_column_and_project_fills_categories(folder, sensors):
    table = sensors(300, seed=0).assign(site=lambda t: np.where(t["flow"] > 0, "wet", "dry"), note="checked")
    table.assign(site=table["site"].mask(table.index < 20)).to_csv("sites.csv", index=False)
    output = run(f"fit sites.csv -o sites {QUICK}")
    error, baseline = map(float, re.search(r"\n  pressure +(\S+) +(\S+)\n", output).groups())
    assert error < baseline / 2 and re.search(r"\n  site +\d+% +\d+% wrong\n", output)
    run("project sites sites.csv -o out.csv --write imputed")
    out = pd.read_csv("out.csv")
    assert list(out) == list(table) and (out["site"] == table["site"])[:20].mean() >= 0.85
    run("project sites sites.csv -o out.npy --write imputed")
    assert np.load("out.npy").shape == (300, 6)
    assert "wrong" not in run(f"fit sites.csv -o sites --ignore site {QUICK}").split("Fitted")[1]


def test_project_takes_no_other_number_for_a_sentinel(folder):
    folder.assign(flow=[-200, 999, -9999] * 2 + [0.5] * 54).to_csv("odd.csv", index=False)
    run("project model odd.csv -o out.csv --write imputed")
    assert pd.read_csv("out.csv")["flow"][:6].tolist() == [-200, 999, -9999] * 2


@pytest.mark.parametrize("name", ["table.xlsx", "table.parquet"])
def test_project_reads_workbooks_and_parquet(folder, model, name):
    table = folder.assign(site="north")
    table.to_excel(name, index=False) if name.endswith("xlsx") else table.to_parquet(name)
    run(f"project model {name} -o out.csv --write imputed")
    out = pd.read_csv("out.csv", parse_dates=["time"])
    assert out[["time", "site"]].to_numpy().tolist() == table[["time", "site"]].to_numpy().tolist()
    np.testing.assert_allclose(out[model.columns_], model.impute(table)[model.columns_], rtol=1e-4)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("in \x1b]0;title\x07\nand more"),
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_a_failure_is_one_plain_line(folder, monkeypatch, capsys, error):
    def fail(*_):
        warnings.warn("about \x1b[2J", stacklevel=1)
        raise error

    monkeypatch.setattr(SurfaceModel, "fit", fail)
    monkeypatch.setattr(sys, "argv", ["thesis-ext", "fit", "table.csv", "-o", "new"])
    with pytest.raises(SystemExit, match="1"):
        main()
    warning, failure = capsys.readouterr().err.splitlines()
    assert warning == r"warning: about \x1b[2J" and failure.startswith("error: ") and failure.isprintable()


def test_a_model_of_an_array_takes_a_table_without_a_header(folder, model):
    x = folder[model.columns_].to_numpy()
    np.save("x.npy", x)
    pd.DataFrame(x).to_csv("x.csv", header=False, index=False)
    run(f"fit x.npy -o bare {QUICK}")
    run("project bare x.csv -o out.csv")
    np.testing.assert_allclose(np.loadtxt("out.csv", delimiter=","), SurfaceModel.load("bare").project(x), rtol=1e-12)


def test_one_row_with_an_empty_cell(folder, model):
    folder[5:6].to_csv("row.csv", index=False)
    run("project model row.csv -o out.csv --write imputed")
    assert pd.read_csv("out.csv")["heat"][0] == pytest.approx(model.impute(folder)["heat"][5])


def test_idx_and_npy_files_give_the_same_images(folder):
    images = (load_digits().images[:200] * 15).astype(np.uint8)
    with gzip.open("images-idx3-ubyte.gz", "wb") as file:
        file.write(b"\0\0\x08\x03" + struct.pack(">3I", *images.shape) + images.tobytes())
    np.save("images.npy", np.asfortranarray(images.astype(">f4")))
    run(f"fit images-idx3-ubyte.gz -o digits {QUICK}")
    run("project digits images-idx3-ubyte.gz -o a.npy")
    run("project digits images.npy -o b.npy")
    np.testing.assert_array_equal(np.load("a.npy"), SurfaceModel.load("digits").project(images))
    np.testing.assert_array_equal(np.load("a.npy"), np.load("b.npy"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit table.csv -o ./table.csv", "overwrite the input"),
        ("project model table.csv -o model", "overwrite the input"),
        ("fit table.csv -o new/../table.csv", "overwrite the input"),
        ("project model table.csv -o new/../table.csv", "overwrite the input"),
        ("project model table.csv -o loop.csv", "symbolic links"),
        ("project model unclosed.npy -o kept.npy", "not an array of numbers"),
        ("fit table.csv -o .", "is a folder"),
        ("fit absent.csv -o kept.npy", "no file at absent.csv"),
        ("fit table.csv -o kept.npy --hidden-sizes 3x4", "whole numbers"),
        ("fit table.csv -o kept.npy --latent-dim 6", "from 1 to 5"),
        ("fit flat.npy -o kept.npy", r"rows of numbers.*\(6,\)"),
        ("fit cut.npy -o kept.npy", "cut short"),
        ("fit garbled.csv.gz -o kept.npy", "cannot read garbled.csv.gz"),
        ("fit pickled.npy -o kept.npy", "not an array of numbers"),
        ("project model narrow.npy -o kept.npy", "has 5 features"),
        ("project model narrow.npy -o kept.npy --ignore x", "is for tables"),
        ("project model table.csv -o out.xlsx", "end in .npy or .csv"),
        ("project table.csv table.csv -o kept.npy", "not a thesis-ext model"),
    ],
)
def test_bad_input_is_named_and_no_file_changes(folder, tmp_path, line, message):
    for name, array in {"flat": np.ones(6), "narrow": np.ones((9, 5)), "pickled": np.array([[{}]]), "kept": 1}.items():
        np.save(name, array)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "narrow.npy").read_bytes()[:-8])
    (tmp_path / "garbled.csv.gz").write_bytes(gzip.compress(b"a,b")[:10] + b"\xff" * 40)
    (tmp_path / "unclosed.npy").write_bytes((tmp_path / "narrow.npy").read_bytes().replace(b"5), }", b"5,  }"))
    (tmp_path / "loop.csv").symlink_to("loop.csv")
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises((ValueError, OSError), match=message):
        run(line)
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before


def torchrun(line, seconds=180):
    """The command's output on two processes. If they stall, all are ended, and the test fails with what they wrote."""
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *f"{launch} --local-addr 127.0.0.1 -m thesis_ext {line}".split()]
    # Gloo would otherwise look the machine's name up, and listen on whichever address that gives.
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONUNBUFFERED": "1"}
    # A file, since a pipe stays open for as long as any worker lives.
    with tempfile.TemporaryFile("w+") as log:
        launcher = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
        try:
            outcome = f"exited with status {launcher.wait(seconds)}"
        except subprocess.TimeoutExpired:
            outcome = f"had not finished after {seconds} s"
        finally:
            # Each worker has a process group of its own. On SIGTERM the launcher ends them, by force after 30 s.
            for ending in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(launcher.pid, ending)
                    launcher.wait(40)
        log.seek(0)
        output = log.read()
    if outcome != "exited with status 0":
        pytest.fail(f"`torchrun -m thesis_ext {line}` {outcome}. It wrote:\n{output}", pytrace=False)
    return output


def test_two_processes_match_one(folder, model, sensors):
    # Sorted, so that contiguous shards would differ; and three blocks, so that the last turn is short.
    x = sensors(17001, seed=0).sort_values("flow")[model.columns_].to_numpy()
    np.save("x.npy", x)
    options = "--latent-dim 2 --hidden-sizes 32,32 --epochs 4"
    assert torchrun(f"fit x.npy -o two {options}").count("Wrote") == 1
    run(f"fit x.npy -o one {options}")
    one, two = SurfaceModel.load("one"), SurfaceModel.load("two")
    assert two.distance_ == pytest.approx(one.distance_, rel=0.1)
    torchrun("project two x.npy -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), two.project(x))


def test_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run("demo")
    theirs, ours = map(float, re.findall(r" ms +([\d.]+)", output))
    before, after = map(float, re.search(r"from ([\d.]+) to ([\d.]+)\. Wrote", output).groups())
    assert "fused kernels" in output and ours == pytest.approx(theirs, rel=0.01) and after < 0.7 * before
    assert imread("demo.png").std() > 0.1


def test_info():
    assert re.search(rf"instruction set +{native.isa} .*\nCUDA kernels .*\ndevice cpu", run("info"))
