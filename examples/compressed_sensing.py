"""Compressed sensing with a generative prior (Bora et al., 2017): 64 pixels from 16 random measurements."""

import torch

import thesis_ext as tx
from examples.models import NOISE, digits, rmse, trained_vae
from examples.pictures import draw_digits


def main(picture):
    train, x = (part.images for part in digits())
    matrix = torch.randn(16, 64) / 8
    measurements = x @ matrix.T

    recovered = tx.ManifoldProjection(trained_vae().decoder, operator=matrix, prior=NOISE**2)(measurements)

    mean = train.mean(0)
    least_squares = mean + (measurements - matrix @ mean) @ torch.linalg.pinv(matrix).T
    draw_digits(picture, {"truth": x, "least squares": least_squares, "projection": recovered})
    return {"error, least squares": rmse(least_squares, x), "error, projection": rmse(recovered, x)}
