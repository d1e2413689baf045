"""The networks that serve as encoder and decoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from thesis_ext._hooks import has_global_hooks, hooks_of
from thesis_ext._ops import cuda
from thesis_ext._ops.bottleneck import MOST_LAYERS
from thesis_ext.bottleneck.modes import is_transformed

MIN_STD = 1e-4
_LSTM_WEIGHTS = [
    f"{name}_l{layer}" for layer in range(MOST_LAYERS) for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
]
_HEAD_LAYERS = [nn.Linear, nn.ReLU, nn.Linear]
_PLAIN_TENSORS = nn.Parameter, Tensor

_State = tuple[Tensor, Tensor]
_LstmParts = tuple[dict[str, Any], tuple[Any, ...], dict[str, Any]]  # Parameters, hooks and attributes.


class RecurrentNetwork(nn.Module):
    """An LSTM and a two-layer head. `lstm` may be replaced by any layer that maps (inputs, state) to the same."""

    _lstm_parts: _LstmParts | None

    def __init__(self, input_size: int, hidden_size: int, head_size: int, raw_size: int, num_layers: int = 1) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, num_layers, batch_first=True)
        self.head = nn.Sequential(nn.Linear(hidden_size, head_size), nn.ReLU(), nn.Linear(head_size, raw_size))

    def _raw_outputs(self, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        hidden, last = _run_recurrent(self.lstm, inputs, state)
        return self.head(hidden).to(inputs.dtype), last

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


class GaussianLSTM(RecurrentNetwork):
    """Gives a diagonal Gaussian at every step."""

    def __init__(self, input_size: int, hidden_size: int, head_size: int, outputs: int, num_layers: int = 1) -> None:
        super().__init__(input_size, hidden_size, head_size, 2 * outputs, num_layers)

    def forward(self, inputs: Tensor, state: Any = None) -> tuple[Tensor, Tensor, Any]:
        """Map (batch, steps, inputs) to a mean and standard deviation, (batch, steps, outputs), and the last state."""
        raw, last = self._raw_outputs(inputs, state)
        mean, raw_std = raw.chunk(2, dim=-1)
        return mean, F.softplus(raw_std) + MIN_STD, last


class CategoricalLSTM(RecurrentNetwork):
    """Gives the logits of the classes at every step."""

    def forward(self, inputs: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """Map (batch, steps, inputs) to logits, (batch, steps, classes), and the last state."""
        return self._raw_outputs(inputs, state)


def plain_weights(network: Any, kind: type[RecurrentNetwork]) -> list[Tensor] | str:
    """The network's weights, or how a replaced layer, a hook or a tensor subclass may change what it does."""
    if type(network) is not kind:
        return f" is not a {kind.__name__}"
    # `_modules` and `_parameters` spare `Module.__getattr__`, whose cost would show in every streamed step.
    head: Any = network._modules["head"]
    layers = list(head._modules.values())
    parts = network._lstm_parts if torch.compiler.is_compiling() else _lstm_parts(network._modules["lstm"])
    if parts is None:
        return f".lstm is not a plain, batch-first nn.LSTM with biases and at most {MOST_LAYERS} layers"
    if type(head) is not nn.Sequential or [type(layer) for layer in layers] != _HEAD_LAYERS:
        return ".head is not a plain Sequential(Linear, ReLU, Linear)"
    parameters, hooks, attributes = parts
    if _drops_out(attributes):
        return ".lstm applies dropout"
    is_patched = "forward" in attributes
    for module in network, head, *layers:
        is_patched = is_patched or "forward" in module.__dict__
        hooks = hooks + hooks_of(module)
    if is_patched or any(map(len, hooks)):
        return " has a layer with a hook, or with a forward of its own"
    weights: list[Any] = [parameters.get(name) for name in _LSTM_WEIGHTS[: 4 * attributes["num_layers"]]]
    weights += [layer._parameters.get(name) for layer in layers[::2] for name in ("weight", "bias")]
    if not all(type(weight) in _PLAIN_TENSORS for weight in weights):
        return " has a weight or bias that is missing, or is not a plain tensor"
    return weights


def _lstm_parts(lstm: Any) -> _LstmParts | None:
    if type(lstm) is not nn.LSTM or lstm.num_layers > MOST_LAYERS or lstm.bidirectional or lstm.proj_size:
        return None
    return (lstm._parameters, hooks_of(lstm), lstm.__dict__) if lstm.batch_first and lstm.bias else None


def _drops_out(attributes: dict[str, Any]) -> bool:
    return attributes["num_layers"] > 1 and attributes["dropout"] > 0 and attributes["training"]


def _run_recurrent(layer: Any, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
    """`layer(inputs, state)`, also where that call could not be differentiated or batched, or takes time first."""
    if inputs.dim() != 3:
        return layer(inputs, state)
    if not getattr(layer, "batch_first", True):
        outputs, last = layer(inputs.transpose(0, 1), state)
        return outputs.transpose(0, 1), last
    transformed = is_transformed()
    needs_training_mode = not layer.training and torch.is_grad_enabled() and cuda.is_gpu(inputs.device)
    if not (transformed or needs_training_mode) or not _is_plain(layer):
        return layer(inputs, state)
    weights = [getattr(layer, name) for name in _LSTM_WEIGHTS[: 4 * layer.num_layers]]
    zeros = inputs.new_zeros(layer.num_layers, inputs.shape[0], layer.hidden_size)
    state = state or (zeros, zeros)
    if transformed:
        return _step_by_step(inputs, state, weights)
    # cuDNN has a backward pass only in training mode, which changes nothing else without dropout.
    outputs, hidden, cell = torch.lstm(
        inputs, state, weights, True, layer.num_layers, dropout=0.0, train=True, bidirectional=False, batch_first=True
    )
    return outputs, (hidden, cell)


def _is_plain(lstm: nn.Module) -> bool:
    if _lstm_parts(lstm) is None or _drops_out(lstm.__dict__):
        return False
    return not (any(hooks_of(lstm)) or has_global_hooks() or "forward" in lstm.__dict__)


def _step_by_step(inputs: Tensor, state: _State, weights: list[Tensor]) -> tuple[Tensor, _State]:
    """The LSTM from elementary operations: torch's own has no rule for `vmap` or for forward mode."""
    hiddens, cells = [], []
    for layer, (hidden, cell) in enumerate(zip(*state, strict=True)):
        weight_ih, weight_hh, bias_ih, bias_hh = weights[4 * layer : 4 * layer + 4]
        outputs = []
        for from_input in F.linear(inputs, weight_ih, bias_ih + bias_hh).unbind(1):
            gates = from_input + F.linear(hidden, weight_hh)
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=-1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            hidden = output_gate.sigmoid() * cell.tanh()
            outputs.append(hidden)
        inputs = torch.stack(outputs, dim=1)
        hiddens.append(hidden)
        cells.append(cell)
    return inputs, (torch.stack(hiddens), torch.stack(cells))
