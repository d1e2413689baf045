"""The causal information bottleneck: a recurrent encoder and decoder, their loss and their predictions."""

from thesis_ext._ops import cuda
from thesis_ext.bottleneck.model import CausalIB
from thesis_ext.bottleneck.proof import prove
from thesis_ext.bottleneck.results import IBLoss, Prediction, StreamState

__all__ = ["CausalIB", "IBLoss", "Prediction", "StreamState"]

cuda.proofs["bottleneck"] = prove
