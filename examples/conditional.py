"""A conditional VAE: find a digit's style, write other digits in it, and classify by the label that fits best."""

import torch

import thesis_ext as tx
from examples.models import LATENT, NOISE, digits, rmse, trained_vae
from examples.pictures import draw_digits


def main(picture):
    vae, (x, labels) = trained_vae(classes=10), digits()[1]
    layer = tx.ManifoldProjection(vae.decode, latent_shape=LATENT, prior=NOISE**2)
    result = layer.solve(x, context=labels)

    # A batch of (digits, 10): each digit under every label.
    trials = layer.solve(x[:, None].expand(-1, 10, -1), context=torch.arange(10).expand(len(x), 10))

    restyled = {f"as a {label}": vae.decode(result.latents, torch.full_like(labels, label)) for label in (2, 7)}
    draw_digits(picture, {"truth": x, "projection": result.points, **restyled})
    return {
        "error, encoder": rmse(vae.decode(vae.encode(x, labels)[0], labels), x),
        "error, projection": rmse(result.points, x),
        "accuracy of the best label": (trials.objective.argmin(1) == labels).float().mean(),
    }
