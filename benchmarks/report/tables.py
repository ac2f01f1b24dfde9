"""Turns results into Markdown tables."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.harness import OURS
from benchmarks.report.goals import Goal, Row, best_peer

Results = dict[str, Any]
WORST_CASES = 10
METRICS = {"seconds": "", "peak_bytes": ", memory"}


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)
    )


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    return f"{1e3 * seconds:,.0f}" if seconds >= 0.1 else f"{1e3 * seconds:.3g}"


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def versions(results: Results) -> str:
    return ", ".join(f"{name} {number}" for name, number in results["machine"]["versions"].items())


def _megabytes(count: int | None) -> str:
    return "–" if count is None else f"{count / 1e6:,.0f}"


def _span(ratios: Sequence[tuple[float, str]]) -> str:
    """From the first to the last of some sorted ratios."""
    ends = (f"{ratio:.2f}×" for ratio, _ in (*ratios[:1], *ratios[-1:]))
    return " to ".join(dict.fromkeys(ends)) or "–"


def progress(row: Row) -> str:
    """The line that a run prints for each measurement."""
    time = milliseconds(row["contenders"][OURS]["seconds"])
    line = f"{row['work']}: {row['case']}, {row['pass']}: {time} ms"
    return f"{line}, {found[0]:.2f}× {found[1]}" if (found := best_peer(row)) else line


def goal_table(goals: Sequence[Goal], rows: Sequence[Row]) -> str:
    """A goal holds only if it holds in every standard case."""
    lines = []
    for goal in goals:
        for pass_name in goal.passes:
            found = sorted(replace(goal, passes=(pass_name,)).ratios(rows))
            outcome = verdict(found[0][0] >= goal.ratio) if found else "unmeasured"
            against = ", ".join(sorted({name for _, name in found}) or goal.against) or "any peer"
            lines.append(
                [
                    goal.work,
                    pass_name + METRICS[goal.metric],
                    against,
                    f"{goal.ratio:g}×",
                    _span(found),
                    outcome,
                ]
            )
    return table(["workload", "pass", "against", "goal", "measured", ""], lines)


def timing_table(rows: Sequence[Row], ceilings: dict[str, float]) -> str:
    figures = "ms", "of ceiling", "speed-up", "MB, ours / peer's", "others, ms"
    return table(["workload", "case", "pass", *figures], (_timing_line(r, ceilings) for r in rows))


def _time(result: dict[str, Any]) -> str:
    graph = result["graph_seconds"]
    return milliseconds(result["seconds"]) + (f" (graph {milliseconds(graph)})" if graph else "")


def _others(row: Row) -> str:
    results = sorted(row["contenders"].items(), key=lambda item: item[1]["seconds"])
    return "; ".join(f"{name} {_time(result)}" for name, result in results if name != OURS) or "–"


def _timing_line(row: Row, ceilings: dict[str, float]) -> list[str]:
    ours = row["contenders"][OURS]
    ratio, peer = best_peer(row) or (1.0, OURS)
    floor = max(
        row["flops"] / ceilings["flops_per_second"], row["bytes"] / ceilings["bytes_per_second"]
    )
    return [
        row["work"],
        row["case"],
        row["pass"],
        _time(ours),
        f"{floor / (ours['graph_seconds'] or ours['seconds']):.0%}" if row["flops"] else "–",
        f"{ratio:.2f}× {peer}",
        f"{_megabytes(ours['peak_bytes'])} / {_megabytes(row['contenders'][peer]['peak_bytes'])}",
        _others(row),
    ]


def _random_sizes(rows: Sequence[Row], ceilings: dict[str, float]) -> list[str]:
    """The worst of the rows that have a peer, and then the range of each workload."""
    slow = [row for row in rows if row["contenders"][OURS]["seconds"] > 1e-3]
    if not slow:
        return []
    worst = sorted(slow, key=lambda row: best_peer(row) or (1.0, OURS))[:WORST_CASES]
    lines = []
    for work in dict.fromkeys(row["work"] for row in slow):
        found = sorted(filter(None, (best_peer(row) for row in slow if row["work"] == work)))
        peers = ", ".join(sorted({name for _, name in found}))
        lines.append([work, str(len(found)), _span(found), peers])
    return [
        "### Random sizes",
        f"The worst {len(worst)} of {len(rows)} measurements, among those over a millisecond.",
        timing_table(worst, ceilings),
        "Each workload's range, over a millisecond:",
        table(["workload", "measurements", "speed-up", "fastest peers"], lines),
    ]


def _peerless_table(rows: Sequence[Row]) -> str:
    lines = ([r["work"], r["case"], _time(r["contenders"][OURS]), _others(r)] for r in rows)
    return table(["workload", "case", "ms", "yardsticks, ms"], lines)


def title(results: Results) -> str:
    machine = results["machine"]
    threads = "1 thread" if machine["threads"] == 1 else f"{machine['threads']} threads"
    cpu = f", {threads}, {machine['instruction_set']}"
    hardware = machine["hardware"] + (cpu if machine["device"] == "cpu" else "")
    height, width = results["image_size"]
    return f"{hardware}, {results['dtype']}, {height}×{width}"


def section(results: Results) -> str:
    """One run's measurements."""
    rows, ceilings = results["rows"], results["ceilings"]
    absent = sorted(
        {f"{n} ({why})" for row in rows for n, why in row["absent"].items() if "+" not in n}
    )
    parts = [
        f"## {title(results)}",
        f"Measured with {versions(results)}. The ceilings are "
        f"{ceilings['flops_per_second'] / 1e9:,.0f} GFLOP/s and "
        f"{ceilings['bytes_per_second'] / 1e9:,.0f} GB/s."
        + (f" Peers left out: {', '.join(absent)}." if absent else ""),
    ]
    if standard := [row for row in rows if row["standard"]]:
        parts += ["### Standard workloads", timing_table(standard, ceilings)]
    drawn = [row for row in rows if not row["standard"]]
    parts += _random_sizes([row for row in drawn if best_peer(row)], ceilings)
    if peerless := [row for row in drawn if not best_peer(row)]:
        parts += ["### Without a peer", _peerless_table(peerless)]
    return "\n\n".join(parts) + "\n"
