"""The model under attack, and the record of what has fooled it."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from thesis_ext.projection import ManifoldProjection
from thesis_ext.robustness.ball import Ball

Function = Callable[[Tensor], Tensor]


class Defence:
    """classifier(layer(x)) as functions of flat rows, on frozen eval-mode copies of the modules."""

    def __init__(self, layer: Function, classifier: Function, sample: Tensor) -> None:
        """`sample` holds a few examples, which show the shapes and whether the classifier gives probabilities."""
        self.layer, self.classifier = _eval_copy(layer), _eval_copy(classifier)
        self.input_shape = sample.shape[1:]
        with torch.no_grad():
            purified = _checked_output("layer", self.layer(sample.clone()), len(sample))
            scores = _checked_output("classifier", self.classifier(purified.clone()), len(sample))
            again = self.classifier(self.layer(sample.clone()))
        if scores.ndim != 2 or scores.shape[1] < 2:
            raise ValueError(
                f"expected the classifier to give (batch, classes) scores for two classes or more, got the shape "
                f"{tuple(scores.shape)}; a single logit z can be given as the two scores (0, z)"
            )
        if (scores - again).abs().max() > 1e-3 * scores.abs().max():
            raise ValueError(
                "the layer or the classifier gave two answers for the same input; these attacks would overstate the "
                "accuracy of a random defence, so fix its noise"
            )
        self.output_shape, self.classes = purified.shape[1:], scores.shape[1]
        self._probabilities = bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-4).all())

    def purify(self, rows: Tensor) -> Tensor:
        """The layer's output. It gets a copy, since it may work in place."""
        return self.layer(rows.reshape(-1, *self.input_shape).clone()).reshape(len(rows), -1)

    def classify(self, rows: Tensor) -> Tensor:
        """The bare classifier's logits. Probabilities saturate, so their logarithms stand in for them."""
        scores = self.classifier(rows.reshape(-1, *self.output_shape).clone()).to(rows.dtype)
        return scores.clamp(min=torch.finfo(scores.dtype).tiny).log() if self._probabilities else scores

    def __call__(self, rows: Tensor) -> Tensor:
        return self.classify(self.purify(rows))


class Attempt:
    """One attack on a batch. It keeps each row's first input that the defence got wrong."""

    def __init__(self, defence: Defence, ball: Ball, labels: Tensor) -> None:
        self.defence, self.ball, self.labels = defence, ball, labels
        self.inputs = ball.centres.clone()
        self.fooled = torch.zeros_like(labels, dtype=torch.bool)

    def remaining(self) -> Tensor:
        """The rows that are not fooled yet."""
        return (~self.fooled).nonzero()[:, 0]

    def record(self, rows: Tensor, inputs: Tensor, scores: Tensor) -> None:
        """Note the whole defence's `scores` for `inputs`, which lie in the balls of `rows`."""
        new = ~is_correct(scores, self.labels[rows]) & ~self.fooled[rows]
        self.inputs[rows[new]] = inputs.detach()[new]
        self.fooled[rows[new]] = True


def is_correct(scores: Tensor, labels: Tensor) -> Tensor:
    """Whether the label scores highest. A NaN among the scores is an error."""
    return (scores.argmax(1) == labels) & ~scores.isnan().any(1)


def margins(scores: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """The label's lead over the target class, or over the best other class: what every attack tries to lower."""
    if targets is None:
        targets = wrong_classes(scores, labels)[:, 0]
    return (scores.gather(1, labels[:, None]) - scores.gather(1, targets[:, None]))[:, 0]


def wrong_classes(scores: Tensor, labels: Tensor) -> Tensor:
    """The wrong classes of each row, highest score first: (rows, classes − 1)."""
    return scores.detach().nan_to_num().scatter(1, labels[:, None], -math.inf).argsort(1, descending=True)[:, :-1]


def _eval_copy(function: Function) -> Function:
    if not callable(function):
        raise TypeError(f"expected a module or a function, such as a model's layer_, got {type(function).__name__}")
    if not isinstance(function, nn.Module):
        return function
    # deepcopy refuses the derived tensors that weight_norm and spectral_norm keep as attributes.
    attributes = (value for module in function.modules() for value in vars(module).values())
    memo: dict[int, Any] = {id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor)}
    frozen = copy.deepcopy(function, memo).eval()
    for parameter in frozen.parameters():
        parameter.detach_()
    for module in frozen.modules():
        if isinstance(module, ManifoldProjection):
            module.gradient = "implicit"
    return frozen


def _checked_output(name: str, output: object, rows: int) -> Tensor:
    if not isinstance(output, Tensor) or output.shape[:1] != (rows,) or not output.is_floating_point():
        found = (
            f"{output.dtype} of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise ValueError(f"expected the {name} to map {rows} examples to a float tensor of {rows} rows, got {found}")
    return output
