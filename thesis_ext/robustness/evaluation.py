"""The one call that runs every attack."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from thesis_ext._checks import fraction, non_negative, whole_number
from thesis_ext._progress import progress_bar
from thesis_ext._seeding import fork_global_generators, seed_global_generators
from thesis_ext.projection.options import flat_bounds
from thesis_ext.robustness.attacks import ATTACKS, NotApplicableError, WorkLimits, prepare
from thesis_ext.robustness.ball import Ball
from thesis_ext.robustness.defence import Attempt, Defence, Function, is_correct
from thesis_ext.robustness.report import Evaluation

_NORMS = {"inf": math.inf, "linf": math.inf, "2": 2, "2.0": 2, "l2": 2}


def evaluate(
    layer: Function,
    classifier: Function,
    x: Tensor,
    y: Tensor,
    epsilon: float,
    *,
    norm: float | str = "inf",
    value_range: tuple[Any, Any] | None = (0.0, 1.0),
    attacks: Iterable[str] = tuple(ATTACKS),
    steps: int = 50,
    restarts: int = 3,
    queries: int = 1000,
    batch_size: int = 256,
    level: float = 0.95,
    seed: int = 0,
    progress: bool = True,
) -> Evaluation:
    """Attack classifier(layer(x)) in five ways, and report each one's accuracy and the worst case for each example.

    Modules run as eval-mode copies, and are left as they were. An attack that cannot apply to this defence is listed
    in `skipped`, and any other failure of an attack is raised. Raises `ValueError` for bad arguments, for a defence
    that is random or whose gradient is NaN, and if no attack applies.

    Each attack lowers the margin between the label's score and a wrong class's, and a NaN score counts as a mistake.
    "transfer", "bpda" and "latent" need a differentiable classifier, and a layer whose output is the size of its input.
    "latent" also needs a `ManifoldProjection`, frozen or not, alone or between reshapes. "implicit" needs a
    differentiable defence, and uses a projection's true gradient even if it has `gradient="identity"`. A function is
    not differentiable if it detaches its input, goes through NumPy, or uses an operation with no derivative.

    Args:
        layer: A `ManifoldProjection`, or any other deterministic module or function of a batch.
        classifier: Maps the layer's output to (batch, classes) logits or probabilities.
        x: (examples, ...) in float32 or float64, with no missing cells, on the models' device.
        y: (examples,) class numbers.
        epsilon: The largest change to an example, in x's units.
        norm: "inf" or 2.
        value_range: (low, high) that every input keeps to: numbers, arrays that fit one example, or None for no limit.
        attacks: Names from `ATTACKS`.
        steps: Steps in each run of a gradient attack or of the latent search.
        restarts: Runs of each of those, aimed at different classes.
        queries: Proposals of the black-box attack for each example.
        batch_size: Examples attacked at once.
        level: The confidence level of the intervals.
        seed: The same seed and `batch_size` give the same report. The global generators of NumPy, torch and Python
            are used and then restored, so another thread that draws from them meanwhile changes the result.
        progress: Whether to draw a progress bar, in a terminal or notebook.
    """
    names, seed = _checked_names(attacks), whole_number("seed", seed, 0, 2**32 - 1)
    counts = {"steps": steps, "restarts": restarts, "queries": queries, "batch_size": batch_size}
    limits = WorkLimits(**{name: whole_number(name, value, 1, 10**7) for name, value in counts.items()})
    level = fraction("level", level)
    with torch.inference_mode(False), torch.no_grad(), fork_global_generators(), _each_warning_once():
        x, y = _checked_examples(x, y)
        ball = _checked_ball(x, epsilon, norm, value_range)
        defence = Defence(layer, classifier, x[:4])
        if y.min() < 0 or y.max() >= defence.classes:
            raise ValueError(f"expected labels from 0 to {defence.classes - 1}, got {y.min()} to {y.max()}")
        correct = _correct(defence, ball.centres, y, limits.batch_size)
        survived, skipped, adversarial = {}, {}, ball.centres.clone()
        with progress_bar("Attacking", len(names) * int(correct.sum()), progress) as advance:
            for name in names:
                advance(0, ATTACKS[name])
                try:
                    inputs = _attack(name, defence, ball, y, correct, limits, seed, advance)
                except NotApplicableError as error:
                    skipped[name] = str(error)
                    advance(int(correct.sum()))
                    continue
                except Exception as error:
                    error.add_note(f"The attack {name!r} failed. A worst case without it could be too high.")
                    raise
                # Success is verified apart from the attack: its inputs go through the defence once more.
                survived[name] = correct & _correct(defence, inputs, y, limits.batch_size)
                adversarial = inputs.where((correct & ~survived[name])[:, None], adversarial)
    if not survived:
        raise ValueError("no attack could run: " + "; ".join(f"{name}: {why}" for name, why in skipped.items()))
    return Evaluation(correct, survived, skipped, adversarial.view(x.shape), ball.epsilon, ball.norm, level)


def _attack(
    name: str,
    defence: Defence,
    ball: Ball,
    y: Tensor,
    correct: Tensor,
    limits: WorkLimits,
    seed: int,
    advance: Callable[..., None],
) -> Tensor:
    """One attack's input for each example. Its draws do not depend on which other attacks run."""
    inputs = ball.centres.clone()
    seed_global_generators(seed, seed, seed)
    attack = prepare(name, defence, ball.centres, limits)
    for rows in correct.nonzero()[:, 0].split(limits.batch_size):
        if len(rows) and ball.epsilon > 0:
            attempt = Attempt(defence, ball[rows], y[rows])
            attack(attempt)
            inputs[rows] = attempt.inputs
        advance(len(rows), ATTACKS[name])
    return inputs


@contextmanager
def _each_warning_once() -> Iterator[None]:
    """Show the first warning from each line. Python would show one at every step, if its text holds a count."""
    shown, show = set(), warnings.showwarning

    def show_first(message: Warning | str, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        if (category, filename, lineno) not in shown:
            shown.add((category, filename, lineno))
            show(message, category, filename, lineno, *rest)

    with warnings.catch_warnings():
        warnings.showwarning = show_first  # type: ignore[assignment]
        yield


def _correct(defence: Defence, inputs: Tensor, y: Tensor, batch_size: int) -> Tensor:
    return is_correct(torch.cat([defence(block) for block in inputs.split(batch_size)]), y)


def _checked_names(attacks: Iterable[str]) -> list[str]:
    names = [str(name).lower() for name in ([attacks] if isinstance(attacks, str) else attacks)]
    if not names or not set(names) <= ATTACKS.keys():
        raise ValueError(f"expected attacks from {', '.join(ATTACKS)}, got {names}")
    return list(dict.fromkeys(names))


def _checked_examples(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    x, y = (value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value)) for value in (x, y))
    if x.dtype not in (torch.float32, torch.float64) or x.ndim < 2 or not x.numel():
        raise ValueError(f"expected x to be a float32 or float64 batch of examples, got {x.dtype} {tuple(x.shape)}")
    if not x.isfinite().all():
        raise ValueError("expected x to be finite, but it holds NaN or an infinity")
    if y.shape != x.shape[:1] or not torch.equal(y.long().to(y.dtype), y):
        raise ValueError(f"expected y to hold {len(x)} whole class numbers, got {y.dtype} {tuple(y.shape)}")
    return x.clone(memory_format=torch.contiguous_format), y.to(x.device, torch.long, copy=True)


def _checked_ball(x: Tensor, epsilon: float, norm: float | str, value_range: tuple[Any, Any] | None) -> Ball:
    if str(norm).lower() not in _NORMS:
        raise ValueError(f"expected norm to be 'inf' or 2, got {norm!r}")
    try:
        low, high = map(x.new_tensor, flat_bounds((None, None) if value_range is None else value_range, x[:1].shape))
    except ValueError as error:
        raise ValueError(
            f"expected value_range as (low, high) with low <= high, numbers or of shape {tuple(x.shape[1:])}, "
            f"got {value_range!r}"
        ) from error
    if not ((low <= x.flatten(1)) & (x.flatten(1) <= high)).all():
        raise ValueError(
            f"x runs from {x.min():.6g} to {x.max():.6g}, outside value_range={value_range!r}; give the range of valid "
            "inputs, or None for no limit"
        )
    epsilon = non_negative("epsilon", epsilon)
    return Ball(x.flatten(1), epsilon, _NORMS[str(norm).lower()], low, high)
