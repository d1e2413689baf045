"""`thesis-ext demo`: the projection layer on handwritten digits, beside plain PyTorch."""

from pathlib import Path
from typing import Annotated

import typer

from thesis_ext.cli.printing import say


def demo(out: Annotated[Path, typer.Option("--out", "-o", help="The picture to write.")] = Path("demo.png")) -> None:
    """Learn a surface of handwritten digits, project noisy ones onto it, and time that beside plain PyTorch."""
    if out.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg"):
        raise ValueError(f"expected the picture's name to end in .png, .svg, .pdf or .jpg, got {out}")
    from thesis_ext.experiments import demo as steps
    from thesis_ext.io.outputs import check_outputs

    check_outputs([out])
    train, clean, noisy = steps.load_digits()
    say(f"Learning a surface ({'-'.join(map(str, steps.SIZES))}) from {len(train):,} handwritten digits ...")
    layer = steps.learn(train)
    say(f"Tuning a plain PyTorch Adam loop, then projecting {len(noisy)} unseen, noisy digits both ways ...\n")
    ours, theirs = steps.compare_with_adam(layer, noisy)
    width = max(len(ours.name), len(theirs.name))
    say(f"  {'':<{width}} {'time':>11}  mean distance")
    for timing in (theirs, ours):
        say(f"  {timing.name:<{width}} {1000 * timing.seconds:8.1f} ms  {timing.distance:13.4f}")
    say(f"\nthesis-ext ran at {theirs.seconds / ours.seconds:.1f}× the speed of plain PyTorch.")
    before, after = steps.draw(layer, clean, noisy, out)
    say(f"Projecting cut the distance to the clean digits from {before:.2f} to {after:.2f}. Wrote {out}")
