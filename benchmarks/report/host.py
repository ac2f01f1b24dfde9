"""The table of what each workload costs the host."""

from collections.abc import Iterable
from typing import Any

from benchmarks.harness import OURS
from benchmarks.report import tables
from benchmarks.report.goals import HOST_GOALS, Row

_HEADER = ("workload", "pass", "rival", "launches", "waits", "host µs", "speed-up", "goal", "")


def description(run: dict[str, Any]) -> str:
    return (
        f"Measured on {run['machine']['hardware']}, as the host of a {run['card']}, with "
        f"{tables.versions(run)}. Each pair is ours / the rival's."
    )


def table(rows: Iterable[Row]) -> str:
    return tables.table(_HEADER, map(_line, rows))


def _line(row: Row) -> list[str]:
    goal = HOST_GOALS[row["work"]]
    ours, rival = row["contenders"][OURS], row["contenders"][goal.rival]
    ratio = rival["seconds"] / ours["seconds"]
    most_launches = goal.launches.get(row["pass"])
    is_met = ratio >= goal.ratio and ours["launches"] <= (most_launches or ours["launches"])

    def pair(metric: str, scale: float = 1) -> str:
        return f"{scale * ours[metric]:,.0f} / {scale * rival[metric]:,.0f}"

    return [
        f"`{row['work']}`",
        row["pass"],
        goal.rival,
        pair("launches"),
        pair("waits"),
        pair("seconds", 1e6),
        f"{ratio:.2f}×",
        f"{goal.ratio:g}×" + (f", {most_launches} launches" if most_launches else ""),
        tables.verdict(is_met),
    ]
