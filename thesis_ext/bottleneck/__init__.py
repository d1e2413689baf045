"""The causal information bottleneck: a recurrent encoder and decoder, their loss and their predictions."""

from .._ops import cuda
from .model import CausalIB
from .proof import prove
from .results import IBLoss, Prediction, StreamState

__all__ = ["CausalIB", "IBLoss", "Prediction", "StreamState"]

cuda.proofs["bottleneck"] = prove
