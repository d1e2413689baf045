"""A start for a curve: the order of the data along a short path through their cluster centres.

From the first principal component a curve can only fold, and it crosses a ring again and again instead of following it.
"""

import math

import torch
from torch import Tensor

_VERTEX_COUNTS = (2, 4, 6, 9, 13, 18, 24, 32, 48, 64)
_CLUSTER_ROUNDS = 15
_PATH_TRIES = 4


class Polyline:
    """Straight segments through `vertices`, (count, width)."""

    def __init__(self, vertices: Tensor) -> None:
        self.starts, self.steps = vertices[:-1], vertices.diff(dim=0)
        self.lengths = self.steps.norm(dim=1).clamp(min=1e-12)

    @classmethod
    def through(cls, points: Tensor) -> "Polyline":
        """The path that explains the points best, as a uniform spread along it with Gaussian noise across it."""
        counts = [count for count in _VERTEX_COUNTS if count <= max(2, len(points) // 5)]
        paths = [cls(_in_short_order(_cluster_centres(points, count))) for count in counts]
        return min(paths, key=lambda path: path._description_length(points))

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """How far along the path each point's nearest place is, from 0 to 1, and the squared distance to it."""
        along = (points @ self.steps.T - (self.starts * self.steps).sum(1)) / self.lengths
        # The two ends run on, so that points beyond them keep their order.
        low, high = torch.zeros_like(self.lengths), self.lengths.clone()
        low[0], high[-1] = -self.lengths[0], 2 * self.lengths[-1]
        foot = along.clamp(low, high)
        squares, segment = (torch.cdist(points, self.starts).square() - foot * (2 * along - foot)).min(1)
        travelled = (self.lengths.cumsum(0) - self.lengths)[segment] + foot.gather(1, segment[:, None])[:, 0]
        return travelled / self.lengths.sum(), squares.clamp(min=0)

    def _description_length(self, points: Tensor) -> float:
        """Nats for a point, with the vertices charged for as the Bayesian information criterion does."""
        rows, width = points.shape
        places, squares = self.locate(points)
        length = (places.max() - places.min()) * self.lengths.sum()
        vertices = len(self.lengths) * width * math.log(rows) / (2 * rows)
        return float(length.log() + (width - 1) * squares.mean().log() / 2 + vertices)


def _cluster_centres(points: Tensor, count: int) -> Tensor:
    """Lloyd's algorithm from k-means++ seeds. Scikit-learn's would triple the time it takes to import `fit_surface`."""
    chosen, squares = [0], (points - points[0]).square().sum(1)
    for _ in range(count - 1):
        chosen.append(int((squares * torch.empty_like(squares).exponential_().reciprocal()).argmax()))
        squares = squares.minimum((points - points[chosen[-1]]).square().sum(1))
    centres = points[chosen]
    for _ in range(_CLUSTER_ROUNDS):
        nearest = torch.cdist(points, centres).argmin(1)
        centres = centres.scatter_reduce(0, nearest[:, None].expand_as(points), points, "mean", include_self=False)
    return centres


def _in_short_order(vertices: Tensor) -> Tensor:
    """The best of a few 2-opt searches. A vertex at no distance from any other closes the path into a tour."""
    distances = torch.nn.functional.pad(torch.cdist(vertices, vertices), (1, 0, 1, 0))
    tours = [_two_opt(distances) for _ in range(_PATH_TRIES)]
    shortest = min(tours, key=lambda tour: float(distances[tour, tour.roll(-1)].sum()))
    return vertices[shortest[1:] - 1]


def _two_opt(distances: Tensor) -> Tensor:
    """From a random tour that begins at vertex 0, reverse the stretch that saves most until none saves anything."""
    count = len(distances)
    tour = torch.nn.functional.pad(torch.randperm(count - 1, device=distances.device) + 1, (1, 0))
    while True:
        following = tour.roll(-1)
        edges = distances[tour, following]
        savings = (edges[:, None] + edges - distances[tour][:, tour] - distances[following][:, following]).triu(2)
        if not savings.max() > 1e-4 * edges.max():
            return tour
        first, last = divmod(int(savings.argmax()), count)
        tour[first + 1 : last + 1] = tour[first + 1 : last + 1].flip(0)
