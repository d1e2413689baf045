"""Images that stand in for MNIST on a machine with no data, and that are about as hard to project."""

import torch

_SHAPES, _STROKES, _POINTS = 10, 2, 20
# In pixels. With this much, the thesis's decoder takes about 13 evaluations a point, and its slowest points over 40.
_JITTER = 3.0


def scribbles(count, seed, device="cpu"):
    """(count, 784) images in [0, 1], and their labels. Each is one of ten shapes of two strokes, drawn unsteadily."""
    shapes = 5 + 18 * torch.rand(_SHAPES, _STROKES, 4, 2, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(_SHAPES, (count,), generator=generator)
    controls = shapes[labels] + _JITTER * torch.randn(count, _STROKES, 4, 2, generator=generator)
    widths = 1 + torch.rand(count, 1, generator=generator) / 2
    s = torch.linspace(0, 1, _POINTS)[:, None]
    bezier = torch.cat([(1 - s) ** 3, 3 * s * (1 - s) ** 2, 3 * s**2 * (1 - s), s**3], dim=1)
    curves = (bezier @ controls).flatten(1, 2).to(device)
    pixels = torch.cartesian_prod(torch.arange(28.0), torch.arange(28.0)).to(device)
    distances = torch.cat([torch.cdist(pixels[None], part).amin(2) for part in curves.split(500)])
    return (3 * (widths.to(device) - distances)).sigmoid(), labels.to(device)
