import json

import numpy as np
import pandas as pd
import pytest

from thesis_ext.experiments import beta_sweeps, simulated, stocks, weather
from thesis_ext.experiments.harness import Run, run_experiment


def results(folder):
    return json.loads((folder / "results.json").read_text("utf-8"))["results"]


@pytest.fixture
def _hardly_training(monkeypatch):
    for driver in (stocks, weather):
        monkeypatch.setattr(driver, "Schedule", lambda *arguments: beta_sweeps.Schedule(2, 4))


def test_the_simulated_series_is_learned_to_its_floor_and_the_run_resumes(tmp_path):
    report = run_experiment("simulated", Run(tmp_path, mode="quick"))
    found = results(tmp_path)
    # y has variance 1 + 1 / (1 − 0.8²), of which the noise is 1.
    assert found["floor"]["test"] == pytest.approx((1 + 1 / 0.36) ** -0.5, abs=0.04)
    assert abs(found["above_floor"]) < 0.01
    assert [fit["collapsed"] for fit in found["sweep"]] == [False, False, True]
    assert (tmp_path / "figure-4.2.png").exists()
    lines = []
    assert run_experiment("simulated", Run(tmp_path, mode="quick", log=lines.append)) == report
    assert len(lines) == 3 and all("reused" in line for line in lines)


def test_the_simulated_series_and_its_full_schedule_are_the_thesis_s():
    task, mean = simulated.simulate(0)
    assert mean[40] == pytest.approx(sum(0.8**k * task.x[40 - k, 0] for k in range(41)))
    assert task.epochs(2000, 200) == beta_sweeps.Schedule(2000 * 40, 200, 0.001, cosine_decay=False)


@pytest.mark.usefixtures("_hardly_training")
def test_weather_reads_the_station_s_ten_minute_file(tmp_path):
    times = pd.date_range("2009-01-01 00:10", periods=6 * 1700, freq="10min", name="Date Time")
    noise = np.random.RandomState(0).standard_normal((2, len(times)))
    columns = {"T (degC)": 5 * np.sin(np.arange(len(times)) * np.pi / 72) + noise[0], "wv (m/s)": np.abs(noise[1])}
    frame = pd.DataFrame(columns, times).round(2)
    frame.iloc[600:603, 1] = -9999
    pd.concat([frame, frame.iloc[:50]]).to_csv(tmp_path / "jena_climate_2009_2016.csv", date_format="%d.%m.%Y %H:%M:%S")
    run = Run(tmp_path / "out", tmp_path, mode="quick")
    np.testing.assert_array_equal(weather.load_hourly(run), frame.iloc[::6].replace(-9999, np.nan))
    run_experiment("weather", run)
    assert results(run.out)["forecast"]["scores"]["summary"]["model"]["mae"] < 0.9
    assert {path.name for path in run.out.glob("*.png")} == {"forecast.png", "figure-4.3.png"}


@pytest.mark.usefixtures("_hardly_training")
def test_the_stocks_run_scores_yesterday_s_close_on_the_shared_days(data_dir, tmp_path):
    run_experiment("stocks", Run(tmp_path, data_dir, mode="quick"))
    assert results(tmp_path)["days"] == 3525
    assert results(tmp_path)["yesterday"]["near_nmae"] == pytest.approx(0.086, abs=0.001)


@pytest.mark.parametrize("name", ["weather", "stocks"])
def test_missing_data_are_named(name, tmp_path):
    with pytest.raises(ValueError, match="needs --data FOLDER"):
        run_experiment(name, Run(tmp_path))
    with pytest.raises(FileNotFoundError, match="no file named"):
        run_experiment(name, Run(tmp_path, tmp_path))
