"""What `CausalIB` returns."""

from typing import NamedTuple

from torch import Tensor


class IBLoss(NamedTuple):
    """Three differentiable scalars, in nats per kept step, with `loss = nll + beta * kl`."""

    loss: Tensor
    nll: Tensor
    kl: Tensor


class StreamState(NamedTuple):
    """Where `CausalIB.predict` stopped. It is never changed in place, so one state can start several futures."""

    step: int  # steps read so far
    encoder: Tensor  # (batch, 2, hidden): the LSTM's h and c
    decoder: Tensor  # (batch, paths, 2, hidden): h and c for each sampled path of z


class Prediction(NamedTuple):
    """The predictive mean and standard deviation, each (batch, steps, targets), and the state to go on from."""

    mean: Tensor
    std: Tensor
    state: StreamState
