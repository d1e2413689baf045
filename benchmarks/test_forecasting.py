"""A whole fit, on the fused kernels and on `nn.LSTM`."""

import numpy as np
import pandas as pd
import pytest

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
