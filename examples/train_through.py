"""Train through the layer: learn the six measurements from which digits are best recovered."""

import torch
from torch import nn
from torch.nn import functional

import thesis_ext as tx
from examples.models import NOISE, digits, minimise, rmse, trained_vae
from examples.pictures import draw_digits


def main(picture):
    train, test = (part.images for part in digits())
    sensor = nn.Parameter(torch.randn(6, 64) / 8)

    def recover(x):
        matrix = functional.normalize(sensor)  # Or else it could grow until the prior counts for nothing.
        return tx.ManifoldProjection(trained_vae().decoder, operator=matrix, prior=NOISE**2)(x @ matrix.T)

    before = recover(test)
    minimise(lambda rows: functional.mse_loss(recover(train[rows]), train[rows]), [sensor], len(train), 40, 0.05, 64)
    after = recover(test)

    draw_digits(picture, {"truth": test, "random sensor": before, "learnt sensor": after})
    return {"error, random sensor": rmse(before, test), "error, learnt sensor": rmse(after, test)}
