"""Invert a trained VAE: fit digits more closely than its encoder does, and fill in hidden pixels."""

import torch

import thesis_ext as tx
from examples.models import NOISE, digits, rmse, trained_vae
from examples.pictures import draw_digits


def main(picture):
    vae, x = trained_vae(), digits()[1].images
    layer = tx.ManifoldProjection(vae.decoder, prior=NOISE**2)

    def autoencode(images):
        return vae.decode(vae.encode(images)[0])

    hidden = torch.rand(x.shape) < 0.5
    damaged = x.masked_fill(hidden, torch.nan)
    filled = layer(damaged)
    encoded = autoencode(torch.where(hidden, digits()[0].images.mean(0), x))  # An encoder needs every pixel.

    draw_digits(picture, {"truth": x, "half hidden": damaged, "encoder": encoded, "projection": filled})
    return {
        "whole digits, encoder": rmse(autoencode(x), x),
        "whole digits, projection": rmse(layer(x), x),
        "hidden pixels, encoder": rmse(encoded[hidden], x[hidden]),
        "hidden pixels, projection": rmse(filled[hidden], x[hidden]),
    }
