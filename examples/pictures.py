"""Drawing, in the package's plot style."""

import matplotlib

from thesis_ext._plotting import figure

__all__ = ["draw_digits", "draw_grid", "figure"]

_INK = matplotlib.colormaps["gray_r"].with_extremes(bad="#BBDDF2")  # Unobserved pixels are blue.


def draw_grid(path, rows, draw, columns=12):
    """Calls `draw(axis, item)` for the first items of each named row."""
    with figure(path, (6.0, 0.42 * len(rows) + 0.1)) as canvas:
        for axes, (name, items) in zip(canvas.subplots(len(rows), columns), rows.items(), strict=True):
            for axis, item in zip(axes, items.detach().numpy(), strict=False):
                draw(axis, item)
                axis.set(xticks=[], yticks=[], frame_on=False)
            axes[0].set_ylabel(name, rotation=0, ha="right", va="center", size=8)


def draw_digits(path, rows, columns=12):
    draw_grid(path, rows, lambda axis, image: axis.imshow(image.reshape(8, 8), cmap=_INK, vmin=0, vmax=1), columns)
