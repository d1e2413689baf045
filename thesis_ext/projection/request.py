"""The kinds of call, each of which gets a plan of its own."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_UNEVEN = 300  # A row's largest weight over their geometric mean.


class Request(NamedTuple):
    """What about a call decides its plan."""

    init: bool = False
    own_operator: bool = False
    prior_mean: bool = False
    weighted: bool = False
    incomplete: bool = False  # Some cell is not observed, or has no weight.
    underdetermined: bool = False  # Some row may need the default prior.
    uneven: bool = False  # Some weights may dwarf the rest, which the preconditioner does not know.
    few_rows: bool = False  # Too few to repay a survey, unless the decoder is a fused MLP.


def inspect_weights(weight: Tensor, unchecked: bool) -> tuple[bool, bool]:
    """Whether any weight is zero, and whether a row's are very uneven. If they stay `unchecked`, both may be so."""
    if unchecked:
        return True, True
    logs = weight.log()
    has_zeros = not math.isfinite(logs.sum().item())
    usual = logs.where(weight > 0, torch.nan).nanmean(1) if has_zeros else logs.mean(1)
    return has_zeros, bool((logs.amax(1) - usual > math.log(_UNEVEN)).any())
