"""Series whose future is known, and a forecaster that trains no network unless given steps."""

import numpy as np
import pandas as pd

from thesis_ext import Forecaster


def framed(values, freq="h", start="2021-01-01", tz=None, **others):
    index = pd.date_range(start, periods=len(values), freq=freq, tz=tz)
    return pd.DataFrame({"y": values, **others}, index)


def daily_wave(rows, noise=1.0, seed=0, **options):
    """Hourly, with a daily cycle of amplitude 10 and an unrelated second column."""
    draws = np.random.RandomState(seed).standard_normal((2, rows))
    return framed(50 + 10 * np.sin(np.arange(rows) * np.pi / 12) + noise * draws[0], x=draws[1], **options)


def squared_driver(rows, freq="h"):
    """y follows |x| of two steps before, which no linear forecast can use. The noise has deviation 0.2."""
    x, noise = np.random.RandomState(0).standard_normal((2, rows))
    return framed(2 * np.abs(np.roll(x, 2)) + 0.2 * noise, freq, x=x)


def hasty(horizon, target="y", **options):
    return Forecaster(target, horizon, **{"beta": [0.1], "max_steps": 0, **options})
