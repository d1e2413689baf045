import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from tests.forecasting.helpers import daily_wave, squared_driver
from thesis_ext import Forecaster
from thesis_ext.cli import app


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def forecast(line):
    return CliRunner().invoke(app, ["forecast", *shlex.split(line)], catch_exceptions=False).output


def report(folder):
    return json.loads(Path(folder, "report.json").read_text("utf-8"), parse_constant=pytest.fail)


def test_training_writes_everything_and_the_model_serves_newer_rows():
    frame = daily_wave(300).rename(columns={"y": r"=Cost $\x$ [/b]"}).rename_axis("=when")
    frame.iloc[:240].to_csv("old.csv")
    frame.iloc[:, ::-1].to_csv("new.csv", sep=";", decimal=",")
    output = forecast(r"old.csv --target '=cost $\x$ [/b]' --horizon 6 -o out --beta-sweep")
    assert all(words in output for words in ("1 hour", "last value", "seasonal", "ridge", "baseline", "90% intervals"))
    names = {"forecast.csv", "report.json", "forecast.png", "model.safetensors", "beta_sweep.png"}
    assert {path.name for path in Path("out").iterdir()} == names
    written = pd.read_csv("out/forecast.csv", index_col="time", parse_dates=True)
    assert written.index.tolist() == frame.index[240:246].tolist()
    np.testing.assert_allclose(written, Forecaster.load("out/model.safetensors").predict(frame.iloc[:240]))
    assert len(report("out")["backtest"]["by_lead"]["model"]["coverage"]) == 6
    assert report("out")["fit"]["trials"][-1]["collapsed"]

    assert "newer than the model" in forecast("new.csv --model out -o next")
    assert report("next")["backtest"]["forecasts"] == 55
    assert pd.read_csv("next/forecast.csv")["time"][0] == "2021-01-13 12:00:00"
    assert "No backtest" in forecast("old.csv --model out/model.safetensors -o same")
    assert Path("same/forecast.csv").read_bytes() == Path("out/forecast.csv").read_bytes()
    with pytest.raises(ValueError, match="horizon is 6, not 7"):
        forecast("new.csv --model out --horizon 7")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--target y", "--horizon"),
        ("--target y --horizon 2 -o .", "overwrite the input"),
        ("--target y --horizon 2 -o forecast.csv/out", "needs a folder"),
        ("--target y --horizon 2 -o new/..", "overwrite the input"),
        ("--target y --horizon 2 --future x", "not 2 values of 'x' after the target's last value"),
        ("--target note --horizon 2", "not read as numbers"),
        ("--target y --horizon 2 --beta 1 --beta-sweep", "exclude each other"),
        ("--target y --horizon 2 --device tpu", "cpu, cuda"),
        ("--model absent", "no model file"),
    ],
)
def test_bad_use_is_named_and_writes_nothing(line, message):
    daily_wave(60).assign(note="fine").rename_axis("time").to_csv("forecast.csv")
    with pytest.raises((ValueError, OSError), match=message):
        forecast(f"forecast.csv {line}")
    assert [path.name for path in Path().iterdir()] == ["forecast.csv"]


@pytest.mark.parametrize("name", ["forecast.csv", "report.json", "forecast.png", "model.safetensors"])
def test_another_program_s_file_is_not_overwritten(name):
    daily_wave(60).rename_axis("time").to_csv("data.csv")
    Path(name).write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match="not the result of an earlier run"):
        forecast("data.csv --target y --horizon 2 -o .")
    assert Path(name).read_text() == '{"mine": 1}'


def test_a_kept_number_stays_data_for_the_saved_model_which_may_replace_its_own_results():
    frame = daily_wave(60).rename_axis("time")
    frame.iloc[[20, -1], 0] = -200
    frame.to_csv("data.csv")
    for line in ("--target y --horizon 2 --keep=-200", "--model forecast"):
        assert "read as missing" not in forecast(f"data.csv {line}")
        assert pd.read_csv("forecast/forecast.csv")["time"][0] == "2021-01-03 12:00:00"


@pytest.mark.filterwarnings("ignore:the (last value lies|level has changed)")
def test_a_saved_model_reads_its_own_sentinels_and_no_others():
    frame = daily_wave(60).rename_axis("time")
    frame.iloc[[20, 30], 0] = -200
    frame.to_csv("data.csv")
    assert "-200 was read as missing in 'y'" in forecast("data.csv --target y --horizon 2")
    for last, flags, start in [(-200, "", "10:00"), (-9999, "", "12:00"), (-200, "--keep=-200", "12:00")]:
        frame.iloc[-2:, 0] = last
        frame.to_csv("data.csv")
        forecast(f"data.csv --model forecast -o next {flags}")
        assert pd.read_csv("next/forecast.csv")["time"][0] == f"2021-01-03 {start}:00"


def test_the_folder_s_results_are_replaced_together_or_not_at_all(monkeypatch):
    def contents():
        return {path.name: path.read_bytes() for path in Path("forecast").iterdir()}

    def full(*_):
        raise OSError("the disk is full")

    daily_wave(60).rename_axis("time").to_csv("old.csv")
    daily_wave(70).rename_axis("time").to_csv("new.csv")
    forecast("old.csv --target y --horizon 2 --beta-sweep")
    before = contents()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Forecaster, "save", full)
        forecast("new.csv --target y --horizon 2")
    assert contents() == before
    forecast("new.csv --target y --horizon 2")
    assert contents().keys() == before.keys() - {"beta_sweep.png"} and not contents().items() & before.items()


def test_two_processes_train_as_well_as_one(monkeypatch):
    squared_driver(600).rename_axis("time").to_csv("data.csv")
    line = "data.csv --target y --horizon 1 --beta 0.01"
    forecast(f"{line} -o one")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"{launch} --local-addr 127.0.0.1 -m thesis_ext forecast {line} -o two"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    one, two = (report(folder)["backtest"]["summary"] for folder in ("one", "two"))
    assert two["model"]["mae"] == pytest.approx(one["model"]["mae"], rel=0.15)
    assert two["model"]["mae"] < 0.7 * two["ridge"]["mae"]


def test_a_long_table_with_plans_is_forecast_plotted_and_served_again():
    promo = (np.random.RandomState(0).rand(2, 63) < 0.3).astype(int)
    truth = np.array([[10], [1000]]) * (1 + promo)
    index = pd.MultiIndex.from_product([["007", "=b"], pd.date_range("2024", periods=63)], names=["item", "day"])
    sales = np.where(np.arange(63) < 60, truth * np.random.RandomState(0).normal(1, 0.01, truth.shape), np.nan)
    pd.DataFrame({"y": sales.ravel(), "promo": promo.ravel()}, index).to_csv("data.csv")
    for line in ("--target y --horizon 3 --series item --future promo", "--model forecast"):
        assert "2 series" in forecast(f"data.csv {line}")
        written = pd.read_csv("forecast/forecast.csv", dtype={"item": str})
        assert written["item"].tolist() == ["007"] * 3 + ["'=b"] * 3 and written["time"][0] == "2024-03-01"
        np.testing.assert_allclose(written["mean"], truth[:, 60:].ravel(), rtol=0.03)


def test_eight_quarters_are_forecast_without_a_backtest_and_a_stray_date_is_named():
    lines = [f"{year}-{month:02}-01,{month}" for year in (2020, 2021) for month in (1, 4, 7, 10)]
    Path("data.csv").write_text("\n".join(["time,y", *lines, "9999-01-01,1", ""]))
    with pytest.warns(UserWarning, match="mistyped, and left out: '9999-01-01"):
        output = forecast("data.csv --target y --horizon 4")
    assert "No backtest" in output and "is empty" not in output and "between its steps" not in output
    np.testing.assert_allclose(pd.read_csv("forecast/forecast.csv")["mean"], [1, 4, 7, 10])
