"""Forecasts with intervals: a linear forecast, a causal information bottleneck that corrects it, and backtests."""

from thesis_ext.forecasting.forecaster import SWEEP_BETAS, Forecaster
from thesis_ext.forecasting.scores import NothingToScore, Scores

__all__ = ["SWEEP_BETAS", "Forecaster", "NothingToScore", "Scores"]
