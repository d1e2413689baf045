"""A whole fit, on the fused kernels and on `nn.LSTM`; and many series at once."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.competitions import Competition, forecast
from thesis_ext import CausalIB, Forecaster

ROWS = 12_000
X, NOISE = np.random.RandomState(0).standard_normal((2, ROWS))
# A daily cycle, and a term in another column that only the network can use.
Y = 5 * np.sin(np.arange(ROWS) * np.pi / 12) + 2 * np.abs(np.roll(X, 4)) + 0.2 * NOISE
FRAME = pd.DataFrame({"y": Y, "x": X}, pd.date_range("2020-01-01", periods=ROWS, freq="h"))


def fit():
    return Forecaster("y", 4, beta=0.01, max_steps=300).fit(FRAME.iloc[:10_000])


def check(forecaster):
    mae = forecaster.evaluate(FRAME).summary["mae"]
    assert mae["model"] < 0.7 * mae["ridge"]
    return f"MAE {mae['model']:.3f}"


@pytest.mark.parametrize("contender", ["thesis-ext", "the same on nn.LSTM"])
def test_fit(measure, monkeypatch, contender):
    if contender != "thesis-ext":
        monkeypatch.setattr(CausalIB, "_fused_weights", lambda model: None)
    measure("Forecasting: a whole fit, 10,000 hourly rows, 300 steps", contender, fit, check, once=True)


@pytest.mark.filterwarnings("ignore::UserWarning")  # Of single series that have changed.
@pytest.mark.parametrize(("method", "contender"), [("model", "thesis-ext"), ("no network", "thesis-ext, max_steps=0")])
def test_many_series(measure, method, contender):
    competition = Competition.load("M3 monthly")

    def check(answer):
        mase, coverage = competition.score(*answer)
        assert mase < 0.863  # AutoETS's.
        return f"MASE {mase:.3f}; coverage {coverage:.1%}"

    case = "Forecasting: fit and forecast the 1,428 monthly series of M3"
    measure(case, contender, lambda: forecast(method, competition), check, once=True)
