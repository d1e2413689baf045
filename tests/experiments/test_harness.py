import json
import math
import sys
import types

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

from thesis_ext.cli import app
from thesis_ext.experiments.harness import Run, run_experiment
from thesis_ext.experiments.report import Report, Table
from thesis_ext.experiments.stages import fingerprint


def never():
    raise AssertionError("a finished stage was computed again")


def test_a_stage_comes_back_whole(tmp_path):
    plain = {"a": [1, math.inf, None, "é"], 0.5: (True, {"tensor": "0"})}
    Run(tmp_path).stage("β = 1/2", lambda: (plain, np.arange(6).reshape(2, 3)[:, ::-1], torch.ones(2), np.float32(2)))
    found, array, tensor, scalar = Run(tmp_path).stage("β = 1/2", never)
    assert (found, scalar) == (plain, 2.0)
    assert isinstance(array, np.ndarray) and array.tolist() == [[2, 1, 0], [5, 4, 3]]
    assert torch.equal(tensor, torch.ones(2))


@pytest.mark.parametrize("change", [{"seed": 1}, {"mode": "quick"}, {"data": torch.ones(3)}, {"inputs": 2}])
def test_other_conditions_never_share_a_stage(tmp_path, change):
    def stage(compute, data=None, inputs=1, **options):
        run = Run(tmp_path, **options)
        run.depends_on(torch.zeros(3) if data is None else data)
        return run.stage("fit", compute, inputs)

    assert stage(lambda: "first") == "first"
    assert stage(lambda: "second", **change) == "second"
    assert stage(never) == "first"


def test_fingerprint_follows_the_contents_of_a_frame():
    frames = [pd.DataFrame({"a": [1.0, last]}) for last in (2.0, 2.0, 3.0)]
    assert fingerprint(frames[0]) == fingerprint(frames[1]) != fingerprint(frames[2])


def test_a_damaged_stage_is_made_again_with_the_same_draws(tmp_path):
    first = Run(tmp_path).stage("draw", lambda: torch.rand(3))
    next((tmp_path / "stages").iterdir()).write_bytes(b"damaged")
    torch.rand(1)
    assert torch.equal(Run(tmp_path).stage("draw", lambda: torch.rand(3)), first)


def test_objects_are_refused(tmp_path):
    with pytest.raises(TypeError, match="not a Linear"):
        Run(tmp_path).stage("model", lambda: torch.nn.Linear(1, 1))


@pytest.mark.parametrize("is_input", [False, True])
def test_nothing_but_an_earlier_report_is_overwritten(tmp_path, is_input):
    (mine := tmp_path / "results.json").write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match="the input" if is_input else "not the result of an earlier run"):
        run_experiment("curves", Run(tmp_path, mine if is_input else None))


def test_the_command_resumes_prints_and_writes(tmp_path, monkeypatch):
    calls = []

    def second():
        calls.append("second")
        if len(calls) == 2:
            raise KeyboardInterrupt
        return math.inf

    def reproduce(run):
        first = run.stage("first", lambda: calls.append("first") or run.pick(quick=0.123456, default=1, thesis=2))
        bound = run.stage("second", second)
        with run.figure("plot") as figure:
            figure.subplots().plot([0, first])
        table = Table("Title", ["What", "Ours", "Thesis"], [["[red]|a|", first, None], ["bound", bound, 4000]])
        return Report([table], {"values": np.array([bound, math.nan])})

    monkeypatch.setitem(sys.modules, "thesis_ext.experiments.curves", types.SimpleNamespace(reproduce=reproduce))
    command = ["reproduce", "curves", "--quick", "--out", str(tmp_path)]
    assert CliRunner().invoke(app, command).exit_code != 0
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0 and calls == ["first", "second", "second"]
    assert "[red]|a|" in result.output
    assert "| [red]\\|a\\| | 0.1235 | – |\n| bound | ∞ | 4,000 |" in (tmp_path / "table.md").read_text("utf-8")
    assert json.loads((tmp_path / "results.json").read_text("utf-8"))["results"] == {"values": ["inf", None]}
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
