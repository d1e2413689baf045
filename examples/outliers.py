"""Outliers: a robust loss ignores the pixels that the squared loss chases."""

import torch

import thesis_ext as tx
from examples.models import NOISE, digits, rmse, trained_vae
from examples.pictures import draw_digits


def main(picture):
    decoder, x = trained_vae().decoder, digits()[1].images
    corrupted = x.masked_fill(torch.rand(x.shape) < 0.15, 3.0)  # Hot pixels, at three times full ink.

    squared = tx.ManifoldProjection(decoder, prior=NOISE**2)(corrupted)
    robust = tx.ManifoldProjection(decoder, loss=tx.Huber(0.1), prior=NOISE**2)(corrupted)

    draw_digits(picture, {"truth": x, "corrupted": corrupted, "squared loss": squared, "Huber loss": robust})
    return {"error, squared loss": rmse(squared, x), "error, Huber loss": rmse(robust, x)}
