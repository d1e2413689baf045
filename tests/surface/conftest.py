import numpy as np
import pandas as pd
import pytest

from thesis_ext import SurfaceModel


@pytest.fixture(scope="session")
def sensors():
    """Makes tables of six noisy sensors, in very different units, that follow two hidden causes."""

    def make(rows, seed):
        rng = np.random.default_rng(seed)
        a, b = rng.uniform(-1, 1, (2, rows))
        signals = np.stack([a, b, a + b, a * b, np.sin(2 * a) - b, a**2 + b], axis=1)
        values = (signals + 0.02 * rng.normal(size=signals.shape)) * [1, 1e-6, 50, 1, 1e4, 1] + [0, 0, 1013, 1e9, 0, 0]
        frame = pd.DataFrame(values, columns=["flow", "strain", "pressure", "clock", "load", "heat"])
        frame.insert(0, "time", pd.date_range("2024-01-01", periods=rows, freq="h"))
        frame.insert(3, "site", rng.choice(["north", "south"], rows))
        return frame

    return make


@pytest.fixture(scope="session")
def model(sensors):
    return SurfaceModel(latent_dim=2, hidden_sizes=(32, 32), epochs=6).fit(sensors(6000, seed=0))
