"""Projection problems on MNIST, each with its objective written out as a user of an Adam loop would."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional

import thesis_ext as tx
from benchmarks import decoders
from tests.projection.decoders import normal


class Case(NamedTuple):
    title: str
    decoder: Any
    latent_shape: tuple[int, ...]
    x: torch.Tensor
    options: dict = {}  # noqa: RUF012
    arguments: dict = {}  # noqa: RUF012

    def objective(self, latents):
        predictions = self.decoder(latents, *self.arguments.get("context", ()))
        operator, loss = self.options.get("operator", self.arguments.get("operator")), self.options.get("loss")
        if callable(operator):
            predictions = operator(predictions)
        elif operator is not None:
            predictions = measured(predictions, operator)
        cells = cell_losses(loss, predictions, self.x)
        weight = self.arguments.get("weight", self.arguments.get("mask"))
        total = (cells if weight is None else cells * weight).flatten(1).sum(1)
        return total + self.options["prior"] * latents.square().flatten(1).sum(1) if "prior" in self.options else total

    def starter(self):
        """A function from x to the loop's starts: zero, or the nearest of the codes that the layer is given."""
        codes = self.options.get("anchors")
        if codes is None:
            return lambda x: x.new_zeros(len(x), *self.latent_shape)
        points = self.decoder(codes)
        squares = points.square().sum(1)
        return lambda x: codes[torch.addmm(squares, x, points.T, alpha=-2).argmin(1)]

    def layer(self):
        return tx.ManifoldProjection(self.decoder, self.latent_shape, **self.options)

    def rows(self, chosen):
        def of_rows(value):
            return tuple(tensor[chosen] for tensor in value) if isinstance(value, tuple) else value[chosen]

        return self._replace(x=self.x[chosen], arguments={name: of_rows(v) for name, v in self.arguments.items()})


def cell_losses(loss, predictions, x):
    if isinstance(loss, tx.Huber):
        return 2 * functional.huber_loss(predictions, x, reduction="none", delta=loss.delta)
    if loss == "bce":
        return functional.binary_cross_entropy(predictions, x, reduction="none")
    if loss == "poisson":
        return predictions - x + x * (x.clamp(min=1) / predictions).log()
    if callable(loss):
        return loss(predictions, x)
    return (predictions - x).abs() if loss == "l1" else (predictions - x).square()


def measured(points, matrix):
    return points @ matrix.T if matrix.dim() == 2 else torch.bmm(points[:, None], matrix.mT)[:, 0]


def thesis(trained, images, labels):
    decoder, codes = trained("thesis")
    return Case("thesis decoder with its training latents", decoder, (10,), images, {"anchors": codes})


def vae(trained, images, labels):
    return Case("VAE 20-400-784", trained("vae")[0], (20,), images)


def wide(trained, images, labels):
    return Case("12-96-96-6000 with a linear output", trained("wide")[0], (12,), decoders.enlarged(images))


def residual(trained, images, labels):
    return Case("residual MLP with LayerNorm", trained("residual")[0], (16,), images)


def siren(trained, images, labels):
    return Case("SIREN on 784 pixels", trained("siren")[0], (16,), images[:100])


def rescaled(trained, images, labels):
    decoder = decoders.Rescaled(trained("vae")[0], images)
    return Case("VAE, rescaled", decoder, (20,), images * decoder.scale + decoder.shift)


def conditional(trained, images, labels):
    return Case("conditional VAE", trained("conditional")[0], (20,), images, {}, {"context": (labels,)})


def deep_sdf(trained, images, labels):
    decoder = trained("sdf")[0]
    torch.manual_seed(0)
    points, x = decoders.sample_field(decoders.signed_distances(images[:100]), 500)
    return Case(
        "DeepSDF under L1, 500 points", decoder, (16,), x, {"loss": "l1", "prior": 0.05}, {"context": (points,)}
    )


def dcgan(trained, images, labels):
    return Case("DCGAN", trained("dcgan")[0], (16,), images[:100])


def upsampling(trained, images, labels):
    return Case("convolutional VAE with Upsample and GroupNorm", trained("upsampling")[0], (12,), images[:100])


def _vae(trained, title, x, options, **arguments):
    return Case(f"VAE, {title}", trained("vae")[0], (20,), x, options, arguments)


def shared_matrix(trained, images, labels):
    matrix = normal(100, 784) / 10
    return _vae(trained, "100 measurements, one matrix", measured(images, matrix), {"operator": matrix, "prior": 0.1})


def own_matrices(trained, images, labels):
    matrices, title = normal(200, 100, 784) / 10, "100 measurements, a matrix for each row"
    return _vae(trained, title, measured(images[:200], matrices), {"prior": 0.1}, operator=matrices)


def super_resolution(trained, images, labels):
    def shrink(points):
        return functional.avg_pool2d(points.view(-1, 1, 28, 28), 4)

    return _vae(trained, "4× super-resolution", shrink(images), {"operator": shrink, "prior": 1e-3})


def _salt_and_pepper(images):
    return images.where(normal(*images.shape).abs() < 1.28, (normal(*images.shape, seed=2) > 0).float())  # 20%


def huber(trained, images, labels):
    return _vae(trained, "salt and pepper, Huber", _salt_and_pepper(images), {"loss": tx.Huber(0.1), "prior": 0.02})


def l1(trained, images, labels):
    return _vae(trained, "salt and pepper, L1", _salt_and_pepper(images), {"loss": "l1", "prior": 0.1})


def variances(trained, images, labels):
    deviations = 0.3 * normal(*images.shape).exp().clamp(0.3, 10)
    x = images + deviations * normal(*images.shape, seed=2)
    return _vae(trained, "a variance for each pixel", x, {"prior": 1}, weight=deviations**-2)


def inpainting(trained, images, labels):
    return _vae(trained, "half the pixels hidden", images, {"prior": 0.02}, mask=normal(*images.shape) > 0)


def cross_entropy(trained, images, labels):
    return _vae(trained, "binary pixels, cross-entropy", (images > 0.5).float(), {"loss": "bce", "prior": 0.5})


def spatial(trained, images, labels):
    x, arguments = decoders.padded(images[:1]), {"init": torch.zeros(1, 4, 8, 8)}
    return Case("a 4 × 8 × 8 latent from init", trained("spatial")[0], (4, 8, 8), x, {"prior": 1e-2}, arguments)


COMMON = [residual, siren, rescaled, conditional, deep_sdf, dcgan, shared_matrix, huber, l1, variances]
CASES = [thesis, vae, wide, *COMMON, inpainting, cross_entropy, upsampling, own_matrices, super_resolution, spatial]
