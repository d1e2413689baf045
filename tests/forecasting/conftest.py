import pytest

from tests.forecasting.helpers import squared_driver
from thesis_ext import Forecaster


@pytest.fixture(scope="session")
def driven():
    """A frame, and a forecaster of its first 1,500 rows that relies on its network."""
    frame = squared_driver(2000).assign(other=lambda frame: frame["x"].to_numpy()[::-1])
    return frame, Forecaster("y", 2, beta=0.01, max_steps=400).fit(frame.iloc[:1500])
