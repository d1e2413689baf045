"""What a decoder computes from its context alone. Torch does that once for each row, for the program to read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from thesis_ext.projection.recording import Call, Lineage, is_query


class ContextPart(NamedTuple):
    """A tensor that meets the latent's descendants, known by where it first does."""

    call: int  # Among the calls that read a descendant; -1 for one of the context's own tensors.
    operand: int  # Among that call's operands, or among those tensors.
    function: Any
    cells: int  # For each row.
    order: Tensor | None = None  # Which of them the program reads.
    weight: Tensor | None = None  # A Linear to apply after that.
    bias: Tensor | None = None

    def of(self, tensor: Any, rows: int, dtype: torch.dtype) -> Tensor:
        if not isinstance(tensor, Tensor) or tensor.numel() != rows * self.cells:
            raise _IrregularError
        flat = tensor.detach().reshape(rows, -1).to(dtype)
        flat = flat if self.order is None else flat.index_select(1, self.order)
        if self.weight is None:
            return flat
        return functional.linear(flat.reshape(rows, -1, self.weight.shape[1]), self.weight, self.bias).flatten(1)


class ContextReader(NamedTuple):
    parts: Sequence[ContextPart]  # In the order of the program's flat context.
    latent: Tensor  # (1, *latent_shape): any will do.

    def __call__(self, decoder: Callable[..., Tensor], context: Sequence[Tensor]) -> Tensor:
        """(rows, all that the program reads). The decoder runs only as far as the last part."""
        try:
            return self._collect(decoder, context)
        except _IrregularError:
            if len(context[0]) <= 2:
                raise ValueError(
                    "expected the decoder to make the same torch calls, on tensors of the same shapes, for every batch "
                    "of contexts; pass backend='autograd' for one that does not"
                ) from None
        # It was traced on two rows, and may work through a larger batch in chunks.
        return torch.cat([self(decoder, half) for half in zip(*(tensor.chunk(2) for tensor in context), strict=True)])

    def _collect(self, decoder: Callable[..., Tensor], context: Sequence[Tensor]) -> Tensor:
        rows = len(context[0])
        if rows == 1:  # A decoder that squeezes its input loses a batch of one.
            context = [tensor.expand(2, *tensor.shape[1:]).contiguous() for tensor in context]
        latents = self.latent.expand(len(context[0]), *self.latent.shape[1:]).contiguous()
        interceptor = _Interceptor(self.parts, latents, context)
        if len(interceptor.found) < len(self.parts):
            try:
                with interceptor:
                    decoder(latents, *context)
            except _AllFound:
                pass
            else:
                raise _IrregularError
        return torch.cat([interceptor.found[index] for index in range(len(self.parts))], dim=1)[:rows]


class _AllFound(BaseException):
    """Ends the decoder's run. Its own code does not catch this."""


class _IrregularError(BaseException):
    """The calls are not those that were traced. The decoder's own code does not catch this either."""


class _Interceptor(TorchFunctionMode):
    def __init__(self, parts: Sequence[ContextPart], latents: Tensor, context: Sequence[Tensor]) -> None:
        super().__init__()
        self.parts, self.lineage, self.form = parts, Lineage(latents), (len(latents), latents.dtype)
        self.found = {i: part.of(context[part.operand], *self.form) for i, part in enumerate(parts) if part.call < 0}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        call = Call(func, args, kwargs or {}, None)
        if is_query(func) or not self.lineage.is_read_by(call):
            return func(*args, **call.kwargs)
        for index, part in enumerate(self.parts):
            if part.call == self.lineage.calls:
                operands = list(call.operands())
                if func != part.function or part.operand >= len(operands):
                    raise _IrregularError
                self.found[index] = part.of(operands[part.operand], *self.form).clone()
        if len(self.found) == len(self.parts):
            raise _AllFound
        result = func(*args, **call.kwargs)
        self.lineage.add(result)
        return result
