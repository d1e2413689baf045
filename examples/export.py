"""Freeze a denoiser, export it to a file, and run the loaded program on a batch of another size."""

import tempfile
from pathlib import Path

import torch

import thesis_ext as tx
from examples.models import digits, rmse, trained_vae
from examples.pictures import draw_digits


def main(picture):
    x, noise = digits()[1].images, 0.3
    noisy = x + noise * torch.randn(x.shape)

    frozen = tx.ManifoldProjection(trained_vae().decoder, prior=noise**2).freeze()
    program = torch.export.export(frozen, (noisy[:8],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, Path(folder) / "denoiser.pt2")
        denoised = torch.export.load(Path(folder) / "denoiser.pt2").module()(noisy)

    draw_digits(picture, {"truth": x, "noisy": noisy, "loaded program": denoised})
    return {
        "error, noisy": rmse(noisy, x),
        "error, loaded program": rmse(denoised, x),
        "largest difference from the frozen layer": (denoised - frozen(noisy)).abs().max(),
    }
