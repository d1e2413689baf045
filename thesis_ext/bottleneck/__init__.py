"""The causal information bottleneck: a recurrent encoder and decoder, their loss and their predictions."""

from .model import CausalIB
from .results import IBLoss, Prediction, StreamState

__all__ = ["CausalIB", "IBLoss", "Prediction", "StreamState"]
