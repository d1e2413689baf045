"""The tables of `thesis-ext reproduce mnist`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from thesis_ext.experiments.mnist_measures import STRENGTH
from thesis_ext.experiments.report import Cell, Table
from thesis_ext.robustness import ATTACKS, Accuracy

FAMILIES = ("surface", "DAE", "AE")
# Table 3.2 as printed: (accuracy, reconstruction error) for each family.
_THESIS = {
    "clean": ((0.94, 3.4), (0.81, 5.4), (0.95, 2.8)),
    "noise": ((0.89, 4.0), (0.92, 3.6), (0.30, 8.1)),
    "pgd": ((0.82, 6.5), (0.53, 5.8), (0.35, 6.0)),
}
_INPUTS = {"clean": "clean", "noise": "noise, σ = 0.5", "variance": "noise, σ² = 0.5", "pgd": "transfer PGD, 0.2"}


def best_of(family: str, names: Iterable[str], merit: Callable[[str], float]) -> str:
    """The best of a family's defences. Like the thesis, this favours the baselines by choosing on the test set."""
    return max((name for name in names if name.split()[0] == family), key=merit)


def best_depths(results: Mapping[str, Any]) -> dict[str, str]:
    """For each family, the defence that is most accurate under transfer PGD."""
    scores = results["table"]["pgd"]
    return {family: best_of(family, scores, lambda name: scores[name]["accuracy"]) for family in FAMILIES}


def worst_case(survived: Mapping[str, Tensor]) -> Accuracy:
    return Accuracy.of(torch.stack(list(survived.values())).all(0))


def tables(results: Mapping[str, Any], test_images: int) -> list[Table]:
    """The adaptive attacks come first: they are the measure of robustness."""
    count = min(test_images, results["schedule"].table_images)
    return [_adaptive(results), _table_3_2(results["table"], count), _checks(results), _training(results["training"])]


def _adaptive(results: Mapping[str, Any]) -> Table:
    found, schedule = results["adaptive"], results["schedule"]
    names = [best_of(family, found, lambda name: worst_case(found[name]).value) for family in (*FAMILIES, "none")]
    rows: list[list[Cell]] = [["worst case", *(str(worst_case(found[name])) for name in names)]]
    for attack, label in ATTACKS.items():
        rows.append([label, *(_share(found[name].get(attack)) for name in names)])
    return Table(
        f"Accuracy under attacks that see the defence: strength {STRENGTH}, "
        f"first {len(found['surface']['transfer']):,} test images",
        ["Attack", *names[:-1], "no defence"],
        rows,
        [
            "The worst case counts the images that survive every attack, with a 95% interval. "
            f"{schedule.restarts} runs of {schedule.steps} steps; {schedule.queries:,} black-box queries."
        ],
    )


def _table_3_2(table: Mapping[str, Mapping[str, Mapping[str, float]]], count: int) -> Table:
    def ours(family: str, scores: Mapping[str, Mapping[str, float]]) -> str:
        accurate = best_of(family, scores, lambda name: scores[name]["accuracy"])
        near = best_of(family, scores, lambda name: -scores[name]["distance"])
        return f"{scores[accurate]['accuracy']:.3f} / {scores[near]['distance']:.2f}"

    rows: list[list[Cell]] = []
    for kind, scores in table.items():
        rows.append([_INPUTS[kind], *(ours(family, scores) for family in (*FAMILIES, "none"))])
        if kind in _THESIS:
            printed = (f"{accuracy:.2f} / {error:.1f}" for accuracy, error in _THESIS[kind])
            rows.append(["in the thesis", *printed, "0.98 / 0" if kind == "clean" else None])
    return Table(
        f"Table 3.2: accuracy / distance to the clean image, on {count:,} test images",
        ["Input", *FAMILIES, "no defence"],
        rows,
        [
            "Transfer PGD attacks the bare classifier and ignores the defence, so its row does not measure robustness.",
            "Where several encoder depths were trained, each figure is that of the best one.",
        ],
    )


def _checks(results: Mapping[str, Any]) -> Table:
    doubled, steps = results["doubled_steps"], results["schedule"].steps
    count = len(doubled["transfer"])
    usual = {attack: results["adaptive"]["surface"][attack][:count] for attack in doubled}
    runs = [(strength, steps, found) for strength, found in results["other_strengths"].items()]
    runs = sorted([*runs, (STRENGTH, steps, usual), (STRENGTH, 2 * steps, doubled)], key=lambda run: run[:2])
    return Table(
        f"The surface at other strengths and with twice the steps, first {count:,} test images",
        ["Strength", "Steps", "Worst case", *(ATTACKS[attack] for attack in doubled)],
        [[strength, steps, str(worst_case(found)), *map(_share, found.values())] for strength, steps, found in runs],
        ["A sound evaluation reaches zero at 0.5, where any image can be made grey, and gains little from more steps."],
    )


def _training(costs: Mapping[str, Mapping[str, float]]) -> Table:
    return Table(
        "Training",
        ["Network", "Epochs", "Seconds", "CPU seconds"],
        [[name, cost["epochs"], round(cost["seconds"]), round(cost["cpu_seconds"])] for name, cost in costs.items()],
        ["Numbers in brackets count the encoder's Linear layers."],
    )


def _share(survived: Tensor | None) -> Cell:
    return None if survived is None else f"{survived.double().mean():.3f}"
