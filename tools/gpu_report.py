"""Turns what `make gpu-check` measured into speed-ups, and into tables for a person to read."""

from collections.abc import Iterable
from typing import Any

Record = dict[str, Any]
_MOST_FAULTS = 12  # For each stage. The report and the log have them all.


def with_speedups(timings: Iterable[Record]) -> list[Record]:
    """A peer gains how many times as long it took as the contender that it is measured `against`."""
    found = [dict(timing) for timing in timings]
    by_name = {(timing["case"], timing["contender"]): timing for timing in found}
    for timing in found:
        if ours := by_name.get((timing["case"], timing["against"])):
            # A time counts only if the answers on both sides passed their checks.
            timing["speedup"] = timing["milliseconds"] / ours["milliseconds"]
            timing["checked"] = timing["checked"] and ours["checked"]
    return found


def targets(timings: Iterable[Record]) -> list[Record]:
    return [
        {key: timing.get(key) for key in ("case", "contender", "target", "speedup")} | {"verdict": _verdict(timing)}
        for timing in timings
        if timing["target"]
    ]


def _verdict(timing: Record) -> str:
    if "speedup" not in timing:
        return "not measured"
    if not timing["checked"]:
        return "wrong answer"
    return "met" if timing["speedup"] >= timing["target"] else "missed"


def describe_stage(name: str, stage: Record) -> str:
    counts = "".join(f", {count} {outcome}" for outcome, count in stage.get("counts", {}).items())
    faults = [f"  {where}: {' '.join(what.split())[:200]}" for where, what in stage["faults"].items()]
    more = [f"  and {len(faults) - _MOST_FAULTS} more"] * (len(faults) > _MOST_FAULTS)
    return "\n".join([f"{name}: {stage['status']} in {stage['seconds']:.0f} s{counts}", *faults[:_MOST_FAULTS], *more])


def tables(report: Record) -> str:
    """All the times and then the targets, in Markdown."""
    lines, last_case = ["| Case | Contender | ms | Against ours | Quality |", "| --- | --- | ---: | ---: | --- |"], None
    for timing in report["timings"]:
        case, last_case = "" if timing["case"] == last_case else timing["case"], timing["case"]
        milliseconds = f"{float(format(timing['milliseconds'], '.3g')):g}"
        lines.append(_row(case, timing["contender"], milliseconds, _times(timing.get("speedup")), timing["quality"]))
    lines += ["", "| Case | Peer | Target | Measured | |", "| --- | --- | ---: | ---: | --- |"]
    for row in report["targets"]:
        lines.append(_row(row["case"], row["contender"], f"{row['target']}×", _times(row["speedup"]), row["verdict"]))
    return "\n".join(lines)


def _times(speedup: float | None) -> str:
    return "" if speedup is None else f"{speedup:.2f}×"


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
