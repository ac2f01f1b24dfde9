"""Turns results into Markdown tables."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.goals import GOALS, Row, best_peer
from benchmarks.harness import OURS

Results = dict[str, Any]
WORST_CASES = 10
METRICS = {"seconds": "", "graph_seconds": ", as a graph", "peak_bytes": ", memory"}


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)
    )


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def _megabytes(count: int | None) -> str:
    return "–" if count is None else f"{count / 1e6:,.0f}"


def goal_table(results: Results) -> str:
    """A goal holds only if it holds in every standard case."""
    lines = []
    for goal in GOALS[results["machine"]["device"]]:
        for pass_name in goal.passes:
            found = sorted(replace(goal, passes=(pass_name,)).ratios(results["rows"]))
            span = " to ".join(
                dict.fromkeys(f"{ratio:.2f}×" for ratio, _ in found[:1] + found[-1:])
            )
            verdict = (
                "unmeasured" if not found else "met" if found[0][0] >= goal.ratio else "**missed**"
            )
            against = ", ".join(sorted({name for _, name in found}) or goal.against) or "any peer"
            lines.append(
                [
                    goal.work,
                    pass_name + METRICS[goal.metric],
                    against,
                    f"{goal.ratio:g}×",
                    span or "–",
                    verdict,
                ]
            )
    return table(["work", "pass", "against", "goal", "measured", ""], lines)


def timing_table(rows: Sequence[Row], ceilings: dict[str, float]) -> str:
    return table(
        ["work", "case", "pass", "ms", "of ceiling", "speed-up", "MB, ours / peer's", "others, ms"],
        (_timing_line(row, ceilings) for row in rows),
    )


def _timing_line(row: Row, ceilings: dict[str, float]) -> list[str]:
    def time(result: dict[str, Any]) -> str:
        graph = result["graph_seconds"]
        return milliseconds(result["seconds"]) + (
            f" (graph {milliseconds(graph)})" if graph else ""
        )

    ours = row["contenders"][OURS]
    others = sorted(row["contenders"].items(), key=lambda item: item[1]["seconds"])
    ratio, peer = best_peer(row) or (1.0, OURS)
    floor = max(
        row["flops"] / ceilings["flops_per_second"], row["bytes"] / ceilings["bytes_per_second"]
    )
    return [
        row["work"],
        row["case"],
        row["pass"],
        time(ours),
        f"{floor / (ours['graph_seconds'] or ours['seconds']):.0%}",
        f"{ratio:.2f}× {peer}",
        f"{_megabytes(ours['peak_bytes'])} / {_megabytes(row['contenders'][peer]['peak_bytes'])}",
        "; ".join(f"{name} {time(result)}" for name, result in others if name != OURS),
    ]


def title(results: Results) -> str:
    machine = results["machine"]
    cpu = f", {machine['threads']} threads, {machine['instruction_set']}"
    hardware = machine["hardware"] + (cpu if machine["device"] == "cpu" else "")
    height, width = results["image_size"]
    return f"{hardware}, {results['dtype']}, {height}×{width}"


def section(results: Results) -> str:
    """Everything about one run."""
    rows, ceilings = results["rows"], results["ceilings"]
    versions = ", ".join(
        f"{name} {number}" for name, number in results["machine"]["versions"].items()
    )
    absent = sorted(
        {f"{n} ({why})" for row in rows for n, why in row["absent"].items() if "+" not in n}
    )
    parts = [
        f"## {title(results)}",
        f"Measured with {versions}. The ceilings are "
        f"{ceilings['flops_per_second'] / 1e9:,.0f} GFLOP/s and "
        f"{ceilings['bytes_per_second'] / 1e9:,.0f} GB/s."
        + (f" Peers left out: {', '.join(absent)}." if absent else ""),
    ]
    if results["judged"]:
        parts += ["### Goals", goal_table(results)]
    parts += ["### Standard workloads", timing_table([r for r in rows if r["standard"]], ceilings)]
    drawn = [row for row in rows if not row["standard"]]
    slow = [row for row in drawn if row["contenders"][OURS]["seconds"] > 1e-3]
    if slow:
        worst = sorted(slow, key=lambda row: best_peer(row) or (1.0, OURS))[:WORST_CASES]
        parts += [
            "### Random sizes",
            f"The worst {len(worst)} of {len(drawn)} measurements, among those over a millisecond.",
            timing_table(worst, ceilings),
        ]
    return "\n\n".join(parts) + "\n"
