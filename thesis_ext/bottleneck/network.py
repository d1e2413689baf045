"""The network that serves as both encoder and decoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._hooks import has_global_hooks, hooks_of
from .._ops import cuda
from .modes import is_transformed

MIN_STD = 1e-4
_LSTM_WEIGHTS = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
_HEAD_LAYERS = [nn.Linear, nn.ReLU, nn.Linear]
_PLAIN_TENSORS = nn.Parameter, Tensor

_State = tuple[Tensor, Tensor]
_LstmParts = tuple[dict[str, Any], tuple[Any, ...], dict[str, Any]]  # Parameters, hooks and attributes.


class GaussianLSTM(nn.Module):
    """An LSTM and a two-layer head that give a diagonal Gaussian at every step."""

    _lstm_parts: _LstmParts | None

    def __init__(self, input_size: int, hidden_size: int, head_size: int, output_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.head = nn.Sequential(nn.Linear(hidden_size, head_size), nn.ReLU(), nn.Linear(head_size, 2 * output_size))

    def forward(self, inputs: Tensor, state: _State | None = None) -> tuple[Tensor, Tensor, _State]:
        """Map (batch, steps, inputs) to a mean and standard deviation, (batch, steps, outputs), and the last h, c."""
        hidden, last = _run_lstm(self.lstm, inputs, state)
        mean, raw_std = self.head(hidden).to(inputs.dtype).chunk(2, dim=-1)
        return mean, F.softplus(raw_std) + MIN_STD, last

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._note_lstm()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_lstm_parts": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_lstm()

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self._note_lstm()

    def _note_lstm(self) -> None:
        # torch.compile breaks its graph on touching an nn.LSTM, so it is given the LSTM's own, live dictionaries.
        self.__dict__["_lstm_parts"] = _lstm_parts(self._modules.get("lstm"))


def plain_weights(network: Any) -> list[Tensor] | None:
    """The network's eight weights, or None if a replaced layer, a hook or a tensor subclass may change what it does."""
    if type(network) is not GaussianLSTM or has_global_hooks():
        return None
    # `_modules` and `_parameters` spare `Module.__getattr__`, whose cost would show in every streamed step.
    head: Any = network._modules["head"]
    layers = list(head._modules.values())
    parts = network._lstm_parts if torch.compiler.is_compiling() else _lstm_parts(network._modules["lstm"])
    if parts is None or type(head) is not nn.Sequential or [type(layer) for layer in layers] != _HEAD_LAYERS:
        return None
    lstm_parameters, hooks, lstm_attributes = parts
    if "forward" in lstm_attributes:
        return None
    for module in network, head, *layers:
        if "forward" in module.__dict__:
            return None
        hooks = hooks + hooks_of(module)
    weights: list[Any] = [lstm_parameters.get(name) for name in _LSTM_WEIGHTS]
    weights += [layer._parameters.get(name) for layer in layers[::2] for name in ("weight", "bias")]
    plain = not any(map(len, hooks)) and all(type(weight) in _PLAIN_TENSORS for weight in weights)
    return weights if plain else None


def _lstm_parts(lstm: Any) -> _LstmParts | None:
    if type(lstm) is not nn.LSTM or lstm.num_layers != 1 or lstm.bidirectional or lstm.proj_size:
        return None
    return (lstm._parameters, hooks_of(lstm), lstm.__dict__) if lstm.batch_first else None


def _run_lstm(lstm: nn.LSTM, inputs: Tensor, state: _State | None) -> tuple[Tensor, _State]:
    """`lstm(inputs, state)`, also where that call could not be differentiated or batched."""
    transformed = is_transformed()
    needs_training_mode = not lstm.training and torch.is_grad_enabled() and cuda.is_gpu(inputs.device)
    if not (transformed or needs_training_mode) or inputs.dim() != 3 or not _is_plain(lstm):
        return lstm(inputs, state)
    weights = [getattr(lstm, name) for name in _LSTM_WEIGHTS]
    zeros = inputs.new_zeros(1, inputs.shape[0], lstm.hidden_size)
    state = state or (zeros, zeros)
    if transformed:
        return _step_by_step(inputs, state, *weights)
    # cuDNN has a backward pass only in training mode, which changes nothing else in one layer.
    outputs, hidden, cell = torch.lstm(
        inputs, state, weights, True, num_layers=1, dropout=0.0, train=True, bidirectional=False, batch_first=True
    )
    return outputs, (hidden, cell)


def _is_plain(lstm: nn.LSTM) -> bool:
    if _lstm_parts(lstm) is None:
        return False
    return lstm.bias and not (any(hooks_of(lstm)) or has_global_hooks() or "forward" in lstm.__dict__)


def _step_by_step(
    inputs: Tensor, state: _State, weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor, bias_hh: Tensor
) -> tuple[Tensor, _State]:
    """The LSTM from elementary operations: torch's own has no rule for `vmap` or for forward mode."""
    hidden, cell = state[0][0], state[1][0]
    outputs = []
    for from_input in F.linear(inputs, weight_ih, bias_ih + bias_hh).unbind(1):
        admit, forget, candidate, output = (from_input + F.linear(hidden, weight_hh)).chunk(4, dim=-1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        hidden = output.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs, dim=1), (hidden[None], cell[None])
