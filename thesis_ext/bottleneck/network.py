"""The network that serves as both encoder and decoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

MIN_STD = 1e-4
_LSTM_WEIGHTS = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
_HEAD_LAYERS = [nn.Linear, nn.ReLU, nn.Linear]
_PLAIN_TENSORS = nn.Parameter, Tensor


class GaussianLSTM(nn.Module):
    """An LSTM and a two-layer head that give a diagonal Gaussian at every step."""

    _lstm_parts: tuple[dict[str, Any], tuple[Any, ...]] | None

    def __init__(self, input_size: int, hidden_size: int, head_size: int, output_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.head = nn.Sequential(nn.Linear(hidden_size, head_size), nn.ReLU(), nn.Linear(head_size, 2 * output_size))

    def forward(
        self, inputs: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """Map (batch, steps, inputs) to a mean and standard deviation, (batch, steps, outputs), and the last h, c."""
        hidden, last = self.lstm(inputs, state)
        mean, raw_std = self.head(hidden).to(inputs.dtype).chunk(2, dim=-1)
        return mean, F.softplus(raw_std) + MIN_STD, last

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._note_lstm()

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self._note_lstm()

    def _note_lstm(self) -> None:
        # torch.compile breaks its graph on touching an nn.LSTM, so it is given the LSTM's own, live dictionaries.
        self.__dict__["_lstm_parts"] = _lstm_parts(self._modules.get("lstm"))


def plain_weights(network: Any) -> list[Tensor] | None:
    """The network's eight weights, or None if a replaced layer, a hook or a tensor subclass may change what it does."""
    if type(network) is not GaussianLSTM:
        return None
    # `_modules` and `_parameters` spare `Module.__getattr__`, whose cost would show in every streamed step.
    head: Any = network._modules["head"]
    layers = list(head._modules.values())
    parts = network._lstm_parts if torch.compiler.is_compiling() else _lstm_parts(network._modules["lstm"])
    if parts is None or type(head) is not nn.Sequential or [type(layer) for layer in layers] != _HEAD_LAYERS:
        return None
    lstm_parameters, hooks = parts
    for module in network, head, *layers:
        hooks = hooks + _hooks(module)
    weights: list[Any] = [lstm_parameters.get(name) for name in _LSTM_WEIGHTS]
    weights += [layer._parameters.get(name) for layer in layers[::2] for name in ("weight", "bias")]
    plain = not any(map(len, hooks)) and all(type(weight) in _PLAIN_TENSORS for weight in weights)
    return weights if plain else None


def _lstm_parts(lstm: Any) -> tuple[dict[str, Any], tuple[Any, ...]] | None:
    if type(lstm) is not nn.LSTM or lstm.num_layers != 1 or lstm.bidirectional or lstm.proj_size:
        return None
    return (lstm._parameters, _hooks(lstm)) if lstm.batch_first else None


def _hooks(module: nn.Module) -> tuple[Any, ...]:
    return module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
