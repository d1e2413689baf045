"""A whole fit, on the fused kernels and on `nn.LSTM`."""

import numpy as np
import pandas as pd
import pytest

from thesis_ext import Forecaster
from thesis_ext.bottleneck import model

ROWS = 12_000
X, NOISE = np.random.RandomState(0).standard_normal((2, ROWS))
# A daily cycle, and a term in another column that only the network can use.
Y = 5 * np.sin(np.arange(ROWS) * np.pi / 12) + 2 * np.abs(np.roll(X, 4)) + 0.2 * NOISE
FRAME = pd.DataFrame({"y": Y, "x": X}, pd.date_range("2020-01-01", periods=ROWS, freq="h"))


@pytest.fixture(params=["fused", "nn.LSTM"])
def _backend(request, monkeypatch):
    if request.param != "fused":
        monkeypatch.setattr(model, "can_fuse", lambda weights: False)


def fit():
    return Forecaster("y", 4, beta=0.01, max_steps=300).fit(FRAME.iloc[:10_000])


@pytest.mark.benchmark(group="Forecaster.fit, 10,000 hourly rows, 300 steps")
@pytest.mark.usefixtures("_backend")
def test_fit(benchmark):
    mae = fit().evaluate(FRAME).summary["mae"]
    assert mae["model"] < 0.7 * mae["ridge"]
    benchmark.extra_info["mae"] = mae["model"]
    benchmark.pedantic(fit, rounds=1)
