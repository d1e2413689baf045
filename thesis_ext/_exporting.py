"""Telling `torch.export` from `torch.compile`."""

import torch


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, except that torch 2.10 makes that true under `torch.compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)
