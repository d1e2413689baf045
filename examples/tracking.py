"""Track a stream: digits fade into each other, and each frame shows a noisy quarter of the pixels."""

import time

import torch
from torch.nn import functional

import thesis_ext as tx
from examples.models import LATENT, NOISE, digits, rmse, trained_vae
from examples.pictures import draw_digits


def main(picture):
    decoder, keyframes = trained_vae().decoder, digits()[1].images[:11]
    truth = functional.interpolate(keyframes.T[None], 301, mode="linear", align_corners=True)[0].T
    stream = (truth + NOISE * torch.randn(truth.shape)).masked_fill(torch.rand(truth.shape) > 0.25, torch.nan)

    # The prior is the noise's variance over that of the latent's change from one frame to the next.
    tracker = tx.ManifoldProjection(decoder, prior=(NOISE / 0.3) ** 2).freeze()
    latent, frames, start = torch.zeros(LATENT), [], time.perf_counter()
    for frame in stream:
        result = tracker.solve(frame, init=latent, prior_mean=latent)
        latent = result.latents
        frames.append(result.points)
    seconds, tracked = time.perf_counter() - start, torch.stack(frames)

    alone = tx.ManifoldProjection(decoder, prior=NOISE**2)(stream)
    rows = {"truth": truth, "frame": stream, "frame alone": alone, "tracked": tracked}
    draw_digits(picture, {name: row[30::10] for name, row in rows.items()})
    return {
        "error, each frame alone": rmse(alone, truth),
        "error, tracked": rmse(tracked, truth),
        "milliseconds a frame": 1000 * seconds / len(stream),
    }
