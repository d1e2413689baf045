"""`CausalIB`: checks its arguments, then hands them to the kernels or to the reference."""

import sys
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from .._checks import whole_number
from .._ops.bottleneck import bottleneck_predict, can_fuse
from .._ops.bottleneck_autograd import bottleneck_loss
from . import reference
from .modes import is_traced, is_transformed
from .network import GaussianLSTM, plain_weights
from .noise import path_noise
from .results import IBLoss, Prediction, StreamState

# `predict` walks through a long series in pieces of about this many path-steps, which bounds its working memory.
_PIECE_PATH_STEPS = 1 << 17
_LEAST_PIECE_STEPS = 8


class CausalIB(nn.Module):
    """A causal information bottleneck: x is encoded, step by step, into a noisy code z, from which y is predicted.

    `encoder` and `decoder` each hold `lstm`, a one-layer `nn.LSTM`, and `head`, `Sequential(Linear, ReLU, Linear)`.
    Every tensor is batch first, and is cast to the parameters' dtype.

    Args:
        input_size: Columns of x.
        target_size: Columns of y.
        latent_size: Columns of the code z.
        hidden_size: Units of each LSTM.
        head_size: Units of each head's hidden layer.
        side_size: Columns of side information, which the decoder reads beside z, free of the KL penalty.
        fused: False always runs plain PyTorch, which second derivatives need. Also an attribute.
    """

    def __init__(
        self,
        input_size: int,
        target_size: int,
        latent_size: int = 10,
        hidden_size: int = 50,
        head_size: int = 100,
        side_size: int = 0,
        *,
        fused: bool = True,
    ) -> None:
        super().__init__()
        self.input_size = whole_number("input_size", input_size, 1)
        self.target_size = whole_number("target_size", target_size, 1)
        self.latent_size = whole_number("latent_size", latent_size, 1)
        self.hidden_size = whole_number("hidden_size", hidden_size, 1)
        self.head_size = whole_number("head_size", head_size, 1)
        self.side_size = whole_number("side_size", side_size, 0)
        self.fused = fused
        self.encoder = GaussianLSTM(self.input_size, self.hidden_size, self.head_size, self.latent_size)
        self.decoder = GaussianLSTM(
            self.latent_size + self.side_size, self.hidden_size, self.head_size, self.target_size
        )

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        beta: float | Tensor = 0.1,
        noise: Tensor | None = None,
        mask: Tensor | None = None,
        side: Tensor | None = None,
    ) -> IBLoss:
        """The loss `nll + beta * kl` and its two terms, summed over columns and averaged over the kept steps.

        Args:
            x: (batch, steps, input_size). NaN or inf at or before a kept step makes the loss NaN; so it does in `side`.
            y: (batch, steps, target_size). A NaN drops that one likelihood term.
            beta: The weight of the KL term, zero or more.
            noise: (batch, steps, latent_size), standard normal; by default drawn from torch's generator.
            mask: (batch, steps), True at the steps to keep. It removes loss terms and nothing else. Whatever follows
                a sequence's last kept step is padding, and may hold NaN. With no step kept, the loss is zero.
            side: (batch, steps, side_size); required if `side_size` is not zero.

        Raises:
            ValueError: If a shape or device does not match, or `beta` is negative or not finite.
        """
        weights = self._fused_weights()
        like = weights[0] if weights else cast(Tensor, self.encoder.lstm.weight_ih_l0)
        x = _checked("x", x, None, self.input_size, like)
        leading = x.shape[:2]
        if leading[1] == 0:
            raise ValueError(f"x must have at least one step, got shape {tuple(x.shape)}")
        y = _checked("y", y, leading, self.target_size, like)
        side = self._checked_side(side, leading, like)
        mask = None if mask is None else _checked_mask(mask, leading, like)
        beta_value = _checked_beta(beta)
        if noise is None:
            noise = torch.randn(*leading, self.latent_size, dtype=like.dtype, device=like.device)
        else:
            noise = _checked("noise", noise, leading, self.latent_size, like)

        if weights and not noise.requires_grad:
            loss, nll, kl = bottleneck_loss(weights, x, y, noise, mask, side, beta_value)
            if not isinstance(beta, Tensor):
                return IBLoss(loss, nll, kl)
        else:
            nll, kl = reference.bottleneck_loss(self.encoder, self.decoder, x, y, noise, mask, side)
        return IBLoss(nll + beta * kl, nll, kl)

    @torch.no_grad()
    def predict(
        self,
        x: Tensor,
        side: Tensor | None = None,
        state: StreamState | None = None,
        samples: int = 32,
        seed: int = 0,
    ) -> Prediction:
        """The mean and standard deviation of y at every step, over `samples` sampled paths of z. No gradients flow.

        Feeding a series in pieces, each with the state that the last returned, equals feeding it whole: the noise
        depends only on `seed`, the absolute step and the path. Torch's generator is left alone.

        Args:
            x: (batch, steps, input_size). NaN or inf makes that sequence's predictions NaN from that step on.
            side: (batch, steps, side_size); required if `side_size` is not zero.
            state: From an earlier call with the same batch and `samples`; None starts new sequences.
            samples: Paths of z. Zero follows z's mean, which is faster but leaves z's uncertainty out of `std`.
            seed: Chooses the paths.

        Raises:
            ValueError: If a shape or device does not match, `state`'s included, or `samples` is negative.
        """
        if torch.compiler.is_dynamo_compiling():  # As a decorator, `disable` would load the compiler for everyone.
            return torch.compiler.disable(self.predict)(x, side, state, samples, seed)
        weights = self._fused_weights()
        like = weights[0] if weights else cast(Tensor, self.encoder.lstm.weight_ih_l0)
        x = _checked("x", x, None, self.input_size, like)
        batch, steps = leading = x.shape[:2]
        side = self._checked_side(side, leading, like)
        paths = max(whole_number("samples", samples, 0), 1)
        start, *states = self._checked_state(state, batch, paths, like)

        if weights:
            run = partial(bottleneck_predict, weights)
        else:
            run = partial(reference.bottleneck_predict, self.encoder, self.decoder)
        piece_steps = max(_PIECE_PATH_STEPS // max(batch * paths, 1), _LEAST_PIECE_STEPS)
        # A trace would fix the number of pieces, and leave the rest of a longer series unwritten.
        if batch and steps and (steps <= piece_steps or is_traced()):
            mean, std, *states = run(x, side, path_noise(seed, start, steps, samples, self.latent_size, like), *states)
            return Prediction(mean, std, StreamState(start + steps, *states))

        mean, std = x.new_empty(batch, steps, self.target_size), x.new_empty(batch, steps, self.target_size)
        for first in range(0, steps if batch else 0, piece_steps):
            piece = slice(first, min(first + piece_steps, steps))
            noise = path_noise(seed, start + first, piece.stop - first, samples, self.latent_size, like)
            side_piece = None if side is None else side[:, piece]
            mean[:, piece], std[:, piece], *states = run(x[:, piece], side_piece, noise, *states)
        return Prediction(mean, std, StreamState(start + steps, *states))

    def _fused_weights(self) -> list[Tensor] | None:
        """The weights for the kernels, or None where only plain PyTorch gives the right answer."""
        if not self.fused or is_transformed() or is_traced():
            return None
        encoder, decoder = plain_weights(self.encoder), plain_weights(self.decoder)
        return encoder + decoder if encoder and decoder and can_fuse(encoder + decoder) else None

    def _checked_side(self, side: Tensor | None, leading: torch.Size, like: Tensor) -> Tensor | None:
        if side is None:
            if self.side_size:
                raise ValueError(f"side is required, since the model was built with side_size={self.side_size}")
            return None
        side = _checked("side", side, leading, self.side_size, like)
        return side if self.side_size else None

    def _checked_state(self, state: StreamState | None, batch: int, paths: int, like: Tensor) -> StreamState:
        shapes = (batch, 2, self.encoder.lstm.hidden_size), (batch, paths, 2, self.decoder.lstm.hidden_size)
        if state is None:
            return StreamState(0, like.new_zeros(shapes[0]), like.new_zeros(shapes[1]))
        step, encoder, decoder = state
        if (encoder.shape, decoder.shape) != shapes:
            raise ValueError(
                f"state must hold tensors shaped {shapes[0]} and {shapes[1]}, got {tuple(encoder.shape)} and "
                f"{tuple(decoder.shape)}; keep the model, the batch size and `samples` the same along a stream"
            )
        return StreamState(whole_number("state.step", step, 0), encoder.to(like), decoder.to(like))


def _checked_beta(beta: float | Tensor) -> float | Tensor:
    if isinstance(beta, Tensor) and (torch.compiler.is_compiling() or is_traced()):  # Its value cannot be read yet.
        torch._assert_async((beta >= 0) & beta.isfinite(), "beta must be finite and not negative")
        return beta.detach().reshape(())
    value = float(beta.detach() if isinstance(beta, Tensor) else beta)
    if not 0 <= value <= sys.float_info.max:  # The compiler takes `< inf` for granted.
        raise ValueError(f"beta must be finite and not negative, got {value}")
    return value


def _check_placement(name: str, tensor: Tensor, like: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}; convert it with torch.as_tensor")
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device} but the model is on {like.device}; move one with .to()")


def _checked(name: str, tensor: Tensor, leading: torch.Size | None, width: int, like: Tensor) -> Tensor:
    _check_placement(name, tensor, like)
    shape = tensor.shape
    if len(shape) != 3 or shape[2] != width or (leading is not None and shape[:2] != leading):
        expected = "batch, steps" if leading is None else f"{leading[0]}, {leading[1]}"
        raise ValueError(f"{name} must have shape ({expected}, {width}), got {tuple(shape)}")
    return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)


def _checked_mask(mask: Tensor, leading: torch.Size, like: Tensor) -> Tensor:
    _check_placement("mask", mask, like)
    if mask.shape != leading:
        raise ValueError(f"mask must have shape {tuple(leading)}, that is (batch, steps), got {tuple(mask.shape)}")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError("mask must hold only True and False, or 1 and 0; it keeps steps, and does not weight them")
    return mask.bool()
