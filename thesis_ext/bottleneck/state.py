"""Running a network from a state, and converting between `StreamState`'s form of a state and the layer's.

The state of torch's own recurrent layers is held as one tensor, (sequences, rows, hidden). That of any other layer is
opaque, and is handed back to it as it came.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map_only

from thesis_ext._exporting import is_exporting
from thesis_ext.bottleneck.modes import can_read, is_transformed

_STOCK_FORWARDS = nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward


def state_shape(network: nn.Module) -> tuple[int, int] | None:
    """The rows and columns of one sequence's state; None if it is opaque."""
    layer = _torch_layer(network)
    if layer is None:
        return None
    return layer.num_layers * (1 + layer.bidirectional) * (2 if layer.mode == "LSTM" else 1), layer.hidden_size


def is_bidirectional(network: nn.Module) -> bool:
    return bool(getattr(getattr(network, "lstm", None), "bidirectional", False))


def resume(network: nn.Module, inputs: Tensor, start: Any, lengths: Tensor | None = None) -> tuple[list[Tensor], Any]:
    """The network's outputs from the state `start`, and its detached state after each sequence's length."""
    layer = _torch_layer(network)
    if layer is None:
        *outputs, last = network(inputs, start)
        return outputs, tree_map_only(Tensor, Tensor.detach, last)
    if lengths is None:
        *outputs, last = network(inputs, _to_layer(layer, start))
        return outputs, _from_layer(layer, last, inputs.dtype)
    # A sequence that is all padding hands its state on, and a NaN in it must not reach the gradients.
    is_empty = (lengths == 0)[:, None, None]
    outputs, end = resume(network, inputs, None if start is None else start.masked_fill(is_empty, 0))
    with torch.no_grad():
        end = _before_padding(network, layer, inputs, start, end, lengths)
        return outputs, end.masked_fill(is_empty, 0) if start is None else start.where(is_empty, end)


def _before_padding(
    network: nn.Module, layer: nn.RNNBase, inputs: Tensor, start: Tensor | None, end: Tensor, lengths: Tensor
) -> Tensor:
    """`end`, with the sequences that have padding run again without it; or with NaN for them, where that cannot be."""
    if torch.compiler.is_dynamo_compiling() and not is_exporting():  # The layer broke the graph already.
        return torch.compiler.disable(_before_padding)(network, layer, inputs, start, end, lengths)
    is_short = (lengths > 0) & (lengths < inputs.shape[1])
    is_altered = any("forward" in module.__dict__ or module._forward_pre_hooks for module in (network, layer))
    if is_altered or type(layer).forward not in _STOCK_FORWARDS or is_transformed() or not can_read(lengths):
        return end.masked_fill(is_short[:, None, None], math.nan)
    (rows,) = is_short.nonzero(as_tuple=True)
    if len(rows) == 0:
        return end
    packed = pack_padded_sequence(inputs[rows], lengths[rows].cpu(), batch_first=True, enforce_sorted=False)
    _, last = layer.forward(packed, _to_layer(layer, None if start is None else start[rows]))
    return end.index_copy(0, rows, _from_layer(layer, last, end.dtype))


def _torch_layer(network: nn.Module) -> nn.RNNBase | None:
    layer = getattr(network, "lstm", None)
    return layer if isinstance(layer, nn.RNNBase) else None


def _to_layer(layer: nn.RNNBase, state: Tensor | None) -> Any:
    if state is None:
        return None
    rows = state.transpose(0, 1)
    if layer.mode != "LSTM":
        return rows.contiguous()
    return rows[0::2, :, : layer.proj_size or None].contiguous(), rows[1::2].contiguous()


def _from_layer(layer: nn.RNNBase, rows: Any, dtype: torch.dtype) -> Tensor:
    if layer.mode == "LSTM":
        hidden, cell = rows
        if layer.proj_size:
            hidden = F.pad(hidden, (0, layer.hidden_size - layer.proj_size))
        rows = torch.stack([hidden, cell], dim=1).flatten(0, -3)  # torch.export in 2.10 adds an axis of size 1.
    return rows.detach().transpose(0, 1).to(dtype)
