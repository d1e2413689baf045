"""`CausalIB`: checks its arguments, then hands them to the kernels or to the reference."""

from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from thesis_ext._checks import whole_number
from thesis_ext._hooks import has_global_hooks
from thesis_ext._ops.bottleneck import LossInputs, bottleneck_predict, kernel_obstacle, read_sizes
from thesis_ext._ops.bottleneck_autograd import bottleneck_loss
from thesis_ext.bottleneck import reference
from thesis_ext.bottleneck.arguments import (
    checked,
    checked_beta,
    checked_labels,
    checked_mask,
    checked_state,
    checked_targets,
)
from thesis_ext.bottleneck.modes import is_traced, is_transformed
from thesis_ext.bottleneck.network import CategoricalLSTM, GaussianLSTM, plain_weights
from thesis_ext.bottleneck.noise import path_noise
from thesis_ext.bottleneck.results import IBLoss, Prediction, StreamState
from thesis_ext.bottleneck.state import is_bidirectional, state_shape

# `predict` walks through a long series in pieces of about this many path-steps, which bounds its working memory.
_PIECE_PATH_STEPS = 1 << 17
_LEAST_PIECE_STEPS = 8
_DECODERS: dict[str, type[GaussianLSTM | CategoricalLSTM]] = {"gaussian": GaussianLSTM, "categorical": CategoricalLSTM}


class CausalIB(nn.Module):
    """A causal information bottleneck: x is encoded, step by step, into a noisy latent z, from which y is predicted.

    `encoder` and `decoder` each hold `lstm`, an `nn.LSTM`, and `head`, `Sequential(Linear, ReLU, Linear)`.
    The first half of a Gaussian head's output is the mean, and the deviation is `softplus(second half) + 1e-4`.
    `encoder(x)` returns z's mean and standard deviation, and the LSTM's state. Every tensor is batch first, and is
    cast to the parameters' dtype. Printing the model says whether the fused kernels run it, and if not, why.

    `lstm` may be replaced by any layer that maps `(inputs, state)` to `(outputs, state)` and starts from None. A
    bidirectional one cannot go on from a state. One that is not derived from `nn.LSTM`, `nn.GRU` or `nn.RNN` keeps its
    own form of state, which has read any padding as zeros, and passes from the loss to `predict` only for one path.

    Args:
        input_size: Columns of x.
        target_size: Columns of y, or the number of classes.
        latent_size: Columns of the latent z.
        hidden_size: Units of each LSTM.
        head_size: Units of each head's hidden layer.
        side_size: Columns of side information, which the decoder reads beside z, free of the KL penalty.
        num_layers: Stacked layers of each LSTM.
        likelihood: "gaussian" for real targets. With "categorical", y holds class labels and the decoder gives logits.
        fused: False always runs plain PyTorch, which second derivatives need; on a GPU they also need
            `torch.backends.cudnn.flags(enabled=False)`. Also an attribute.
    """

    # For models that were pickled whole before these options existed.
    num_layers = 1
    likelihood = "gaussian"

    def __init__(
        self,
        input_size: int,
        target_size: int,
        latent_size: int = 10,
        hidden_size: int = 50,
        head_size: int = 100,
        side_size: int = 0,
        *,
        num_layers: int = 1,
        likelihood: Literal["gaussian", "categorical"] = "gaussian",
        fused: bool = True,
    ) -> None:
        super().__init__()
        if likelihood not in _DECODERS:
            raise ValueError(f'expected likelihood to be "gaussian" or "categorical", got {likelihood!r}')
        self.input_size = whole_number("input_size", input_size, 1)
        self.target_size = whole_number("target_size", target_size, 2 if likelihood == "categorical" else 1)
        self.latent_size = whole_number("latent_size", latent_size, 1)
        self.hidden_size = whole_number("hidden_size", hidden_size, 1)
        self.head_size = whole_number("head_size", head_size, 1)
        self.side_size = whole_number("side_size", side_size, 0)
        self.num_layers = whole_number("num_layers", num_layers, 1)
        self.likelihood = likelihood
        self.fused = fused
        widths = self.hidden_size, self.head_size
        self.encoder = GaussianLSTM(self.input_size, *widths, self.latent_size, self.num_layers)
        self.decoder = _DECODERS[likelihood](
            self.latent_size + self.side_size, *widths, self.target_size, self.num_layers
        )

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        beta: float | Tensor = 0.1,
        noise: Tensor | None = None,
        mask: Tensor | None = None,
        side: Tensor | None = None,
        state: StreamState | None = None,
    ) -> IBLoss:
        """The loss `nll + beta * kl` and its two terms, summed over columns and averaged over the kept steps.

        Gradients reach the parameters, `x`, `y` and `side`. Under `torch.no_grad()` the backward work is skipped.
        Make one ordinary call before capturing the loss in a CUDA graph.

        Args:
            x: (batch, steps, input_size). NaN or inf at or before a kept step makes the loss NaN; so it does in `side`.
            y: (batch, steps, target_size). A NaN drops that one likelihood term. Under the categorical likelihood,
                (batch, steps) of integers, where -100 drops the term; unlike in `cross_entropy`, its step still counts
                in the average. On a GPU, a label that is no class fails a device-side assertion.
            beta: The weight of the KL term, zero or more. Annealing it does not make `torch.compile` compile at every
                value, and a tensor may change between the replays of a CUDA graph.
            noise: (batch, steps, latent_size), standard normal; by default drawn from torch's generator.
            mask: (batch, steps), True at the steps to keep. It removes loss terms and nothing else. Whatever follows
                a sequence's last kept step is padding, and may hold NaN. With no step kept, the loss is zero.
            side: (batch, steps, side_size); required if `side_size` is not zero.
            state: The `state` of the last call's result, to continue its sequences; None starts new ones. That state
                is detached, so backpropagation is truncated at each call. One that requires a gradient gets it,
                so `StreamState(0, encoder, decoder)` can hold a learned initial state.

        Raises:
            ValueError: If a shape, dtype or device does not match, a label is not a class, or `beta` is negative or
                not finite.
        """
        weights = self._fused_weights()
        like = weights[0] if weights else self._any_weight()
        x = checked("x", x, None, self.input_size, like)
        batch, steps = leading = x.shape[:2]
        if steps == 0:
            raise ValueError(f"x must have at least one step, got shape {tuple(x.shape)}")
        mask = None if mask is None else checked_mask(mask, leading, like)
        if self.likelihood == "categorical":
            y = checked_labels(y, leading, self.target_size, mask, like)
        else:
            y = checked_targets(y, leading, self.target_size, like)
        side = self._checked_side(side, leading, like)
        start, encoder_state, decoder_state = self._checked_state(state, batch, 1, weights, like)
        beta_value = checked_beta(beta)
        if noise is None:
            noise = torch.randn(*leading, self.latent_size, dtype=like.dtype, device=like.device)
        else:
            noise = checked("noise", noise, leading, self.latent_size, like)

        inputs, loss = LossInputs(x, y, side, encoder_state, decoder_state, noise, mask), None
        if weights and not noise.requires_grad:
            loss, nll, kl, encoder_state, decoder_state = bottleneck_loss(inputs, weights, beta_value)
        else:
            nll, kl, encoder_state, decoder_state = reference.bottleneck_loss(self.encoder, self.decoder, inputs)
        if loss is None or isinstance(beta, Tensor):
            loss = nll + beta * kl
        return IBLoss.of((loss, nll, kl), StreamState(start + steps, encoder_state, decoder_state))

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

        Under the categorical likelihood they are those of the one-hot y, so the mean holds the classes' probabilities.
        Feeding a series in pieces, each with the state that the last returned, equals feeding it whole: the noise
        depends only on `seed`, the absolute step and the path. Torch's generator is left alone.

        Trace this at the longest length that you will use. Before capturing it in a CUDA graph, make the same call
        once; the graph replays the noise of those steps, which is kept until the process ends.

        Args:
            x: (batch, steps, input_size). NaN or inf makes that sequence's predictions NaN from that step on.
            side: (batch, steps, side_size); required if `side_size` is not zero.
            state: From an earlier call with the same batch and `samples`, or from the loss; None starts new sequences.
            samples: Paths of z, in antithetic pairs, so an even number gives the more accurate mean. Zero follows z's
                mean, which is faster but leaves z's uncertainty out of `std`.
            seed: Chooses the paths.

        Raises:
            ValueError: If a shape or device does not match, `state`'s included, or `samples` is negative.
        """
        if torch.compiler.is_dynamo_compiling():  # As a decorator, `disable` would load the compiler for everyone.
            return torch.compiler.disable(self.predict)(x, side, state, samples, seed)
        weights = self._fused_weights()
        like = weights[0] if weights else self._any_weight()
        x = checked("x", x, None, self.input_size, like)
        batch, steps = leading = x.shape[:2]
        side = self._checked_side(side, leading, like)
        paths = max(whole_number("samples", samples, 0), 1)
        start, *states = self._checked_state(state, batch, paths, weights, like)

        piece_steps = max(_PIECE_PATH_STEPS // max(batch * paths, 1), _LEAST_PIECE_STEPS)
        run: Any
        if weights:
            run = partial(bottleneck_predict, weights, self.likelihood == "categorical")
        else:
            run = partial(reference.bottleneck_predict, self.encoder, self.decoder, self.likelihood == "categorical")
            # Only of torch's own one-way layers is it known that pieces equal the whole.
            if any(
                state_shape(network) is None or is_bidirectional(network) for network in (self.encoder, self.decoder)
            ):
                piece_steps = max(steps, 1)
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

    def extra_repr(self) -> str:
        try:
            found = self._weights_or_obstacle()
        except Exception as error:  # Printing a broken model must still work.
            found = str(error)
        path = f"plain PyTorch, because {found}" if isinstance(found, str) else "fused"
        return f"likelihood={self.likelihood!r}, path: {path}"

    def _fused_weights(self) -> list[Tensor] | None:
        found = self._weights_or_obstacle()
        return None if isinstance(found, str) else found

    def _weights_or_obstacle(self) -> list[Tensor] | str:
        """The weights for the kernels, or why only plain PyTorch gives the right answer."""
        if not self.fused:
            return "fused is False"
        if is_transformed() or is_traced():
            return "the call is being transformed or traced"
        if has_global_hooks():
            return "a global module hook is registered"
        encoder = plain_weights(self._modules["encoder"], GaussianLSTM)
        if isinstance(encoder, str):
            return "encoder" + encoder
        decoder = plain_weights(self._modules["decoder"], _DECODERS[self.likelihood])
        if isinstance(decoder, str):
            return "decoder" + decoder
        return kernel_obstacle(encoder + decoder) or encoder + decoder

    def _any_weight(self) -> Tensor:
        weight = getattr(getattr(self.encoder, "lstm", None), "weight_ih_l0", None)  # A replica has no `parameters()`.
        return next(self.parameters()) if weight is None else weight

    def _checked_side(self, side: Tensor | None, leading: torch.Size, like: Tensor) -> Tensor | None:
        if side is None:
            if self.side_size:
                raise ValueError(f"side is required, since the model was built with side_size={self.side_size}")
            return None
        side = checked("side", side, leading, self.side_size, like)
        return side if self.side_size else None

    def _checked_state(
        self, state: StreamState | None, batch: int, paths: int, weights: list[Tensor] | None, like: Tensor
    ) -> StreamState:
        if state is None:
            return StreamState(0, None, None)
        if not isinstance(state, tuple | list) or len(state) != 3:
            raise TypeError(f"state must be the `state` of an earlier result, got {type(state).__name__}")
        shapes: list[tuple[int, int] | None]
        if weights:  # torch.compile breaks its graph on touching an nn.LSTM.
            shapes = [sizes.state() for sizes in read_sizes([weight.shape for weight in weights])]
        elif is_bidirectional(self.encoder) or is_bidirectional(self.decoder):
            raise ValueError("a bidirectional layer reads later steps, so it cannot go on from a state; feed x whole")
        else:
            shapes = [state_shape(self.encoder), state_shape(self.decoder)]
        step, encoder, decoder = state
        if encoder is not None and shapes[0] is not None:
            encoder = checked_state("state.encoder", encoder, (batch, *shapes[0]), like)
        if decoder is not None and shapes[1] is not None:
            decoder = checked_state("state.decoder", decoder, (batch, paths, *shapes[1]), like)
        return StreamState(whole_number("state.step", step, 0), encoder, decoder)
