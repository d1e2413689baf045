"""Forecasts with intervals: a linear forecast, a causal information bottleneck that corrects it, and backtests."""

from .forecaster import SWEEP_BETAS, Forecaster
from .scores import NothingToScore, Scores

__all__ = ["SWEEP_BETAS", "Forecaster", "NothingToScore", "Scores"]
