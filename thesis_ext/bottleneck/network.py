"""The network that serves as both encoder and decoder."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

MIN_STD = 1e-4
_LSTM_WEIGHTS = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"


class GaussianLSTM(nn.Module):
    """An LSTM and a two-layer head that give a diagonal Gaussian at every step."""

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


def plain_weights(network: nn.Module) -> list[Tensor] | None:
    """The network's eight weights, or None if a replaced layer, a hook or a tensor subclass may change what it does."""
    # `_modules` and `_parameters` spare `Module.__getattr__`, which would add a third to a streamed step.
    layers: dict[str, Any] = network._modules
    if type(network) is not GaussianLSTM or type(layers["head"]) is not nn.Sequential:
        return None
    parts: list[Any] = [layers["lstm"], *layers["head"]._modules.values()]
    if [type(part) for part in parts] != [nn.LSTM, nn.Linear, nn.ReLU, nn.Linear]:
        return None
    for part in (network, layers["head"], *parts):
        if part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks:
            return None
    lstm, first, _, last = parts
    if lstm.num_layers != 1 or lstm.bidirectional or lstm.proj_size or not lstm.batch_first:
        return None
    weights: list[Any] = [lstm._parameters.get(name) for name in _LSTM_WEIGHTS]
    weights += [layer._parameters.get(name) for layer in (first, last) for name in ("weight", "bias")]
    return weights if all(type(weight) in (nn.Parameter, Tensor) for weight in weights) else None
