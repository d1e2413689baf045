"""DeepSDF: complete an unseen shape from its signed distances at 48 points."""

import torch

import thesis_ext as tx
from examples.models import SIDE, digits, rmse, sample_fields, signed_distances, trained_deepsdf
from examples.pictures import draw_grid


def main(picture):
    network, latents = trained_deepsdf()
    truth = signed_distances(digits()[1].images[:48])
    points, distances = sample_fields(truth, 48)

    layer = tx.ManifoldProjection(network, anchors=latents, prior=1e-3)
    found = layer.solve(distances, context=points).latents

    def render(t):
        grid = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE)] * 2).flip(1)
        return network(t, grid.expand(len(t), -1, -1)).view(-1, SIDE, SIDE)

    def draw(axis, item):
        axis.set(xlim=(-1, 1), ylim=(1, -1), aspect=1)
        if item.shape == truth.shape[1:]:
            axis.contourf(item, [-2, 0], colors="k", extent=(-1, 1, -1, 1))
        else:
            axis.scatter(*item[:, :2].T, c=["k" if inside else "C5" for inside in item[:, 2] < 0], s=3, linewidths=0)

    samples, completed = torch.cat([points, distances[..., None]], dim=2), render(found)
    draw_grid(picture, {"truth": truth, "samples": samples, "completed": completed}, draw)
    return {"error, mean shape": rmse(truth.mean(0), truth), "error, projection": rmse(completed, truth)}
