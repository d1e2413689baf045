"""Runs the recipes of docs/recipes.md on real data. Each prints its measurements and draws a picture."""

import argparse
from importlib import import_module
from pathlib import Path

import torch

NAMES = (
    "invert_vae",
    "conditional",
    "compressed_sensing",
    "outliers",
    "deepsdf",
    "tracking",
    "train_through",
    "export",
    "clean_table",
    "forecast_many",
    "causal_ib",
)


def run(name, folder):
    """Saves the example's picture in `folder`, and returns its measurements."""
    example = import_module(f"examples.{name}")
    torch.manual_seed(0)
    return {key: float(value) for key, value in example.main(folder / f"{name}.png").items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m examples", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(NAMES)}; by default all")
    parser.add_argument("--out", type=Path, default=Path("results/examples"), help="the folder for the pictures")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no example named {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or NAMES:
        print(f"{name}: {options.out / name}.png")
        for key, value in run(name, options.out).items():
            print(f"  {key}: {value:.3g}")


if __name__ == "__main__":
    main()
