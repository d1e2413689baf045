"""What `CausalIB` returns."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.serialization import add_safe_globals
from torch.utils import _pytree as pytree


class StreamState(NamedTuple):
    """Where a call stopped. It carries no gradient and is never changed in place, so it can start several futures.

    For an LSTM, a sequence's rows are h and c of each layer in turn; a GRU has only h. A recurrent layer of another
    class keeps its state in its own form. None is the state before the first step. To restart one sequence, zero its
    rows in both tensors. `torch.load` reads a state from a checkpoint once `thesis_ext.bottleneck` is imported.

    After a masked loss, a sequence's state is that after its last kept step; one with no kept step hands its state on.
    In plain PyTorch this takes a second run of each padded sequence. Its state is NaN where that cannot be done: if the
    layer has a pre-hook or its own `forward`, under `torch.func`, and while the call is traced or captured. The loss
    and its gradients are unaffected.
    """

    step: int  #: The steps read so far.
    encoder: Any  #: (batch, rows, hidden)
    decoder: Any  #: (batch, paths, rows, hidden), for each sampled path of z; the loss has one path


add_safe_globals([StreamState])  # So that `torch.load` reads a checkpoint that holds one.


class IBLoss(tuple[Tensor, Tensor, Tensor]):
    """Three differentiable scalars, in nats per kept step, with `loss = nll + beta * kl`.

    It unpacks as `loss, nll, kl`. `state`, which continues the sequences in the next call, is an attribute only.
    """

    state: StreamState

    @staticmethod
    def of(terms: Iterable[Tensor], state: StreamState) -> "IBLoss":
        result = IBLoss(terms)
        result.state = state
        return result

    @property
    def loss(self) -> Tensor:
        return self[0]

    @property
    def nll(self) -> Tensor:
        return self[1]

    @property
    def kl(self) -> Tensor:
        return self[2]

    def _asdict(self) -> dict[str, Tensor]:
        return {"loss": self.loss, "nll": self.nll, "kl": self.kl}

    def __repr__(self) -> str:
        return f"IBLoss(loss={self.loss!r}, nll={self.nll!r}, kl={self.kl!r})"


def _flatten(result: IBLoss) -> tuple[list[Any], int]:
    return [*result, result.state.encoder, result.state.decoder], result.state.step


def _unflatten(children: Iterable[Any], step: int) -> IBLoss:
    *terms, encoder, decoder = children
    return IBLoss.of(terms, StreamState(step, encoder, decoder))


# DistributedDataParallel, vmap and export take a module's result apart and rebuild it.
pytree.register_pytree_node(
    IBLoss,
    _flatten,
    _unflatten,
    serialized_type_name="thesis_ext.bottleneck.IBLoss",
    flatten_with_keys_fn=lambda result: (
        [(pytree.SequenceKey(i), child) for i, child in enumerate(_flatten(result)[0])],
        result.state.step,
    ),
)


class Prediction(NamedTuple):
    """The predictive mean and standard deviation, each (batch, steps, targets), and the state to go on from.

    Under the categorical likelihood they are those of the one-hot target, so `mean` holds the classes' probabilities.
    """

    mean: Tensor
    std: Tensor
    state: StreamState
