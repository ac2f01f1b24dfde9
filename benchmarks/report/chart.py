"""Draws each standard work's speed-up over its fastest peer."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks.report.goals import best_peer
from benchmarks.report.tables import Results, title

SERIES = {"forward": ("forward",), "with backward": ("forward+backward", "step")}


def draw(results: Results, path: Path) -> None:
    """A bar is the work's worst standard case."""
    rows = [row for row in results["rows"] if row["standard"]]
    works = list(dict.fromkeys(row["work"] for row in rows))
    figure = Figure(figsize=(8, 1.4 + 0.5 * len(works)), layout="constrained")
    axes = figure.subplots()
    largest = 2.0
    for shift, (series, passes) in zip((-0.2, 0.2), SERIES.items(), strict=True):
        worst = {}
        for place, work in enumerate(works):
            found = (
                best_peer(row) for row in rows if row["work"] == work and row["pass"] in passes
            )
            if ratios := [ratio for ratio in found if ratio]:
                worst[place + shift] = min(ratios)
        widths = [ratio - 1 for ratio, _ in worst.values()]
        axes.barh(list(worst), widths, height=0.38, left=1, label=series)
        for height, (ratio, peer) in worst.items():
            axes.text(1.02 * max(ratio, 1), height, f"{ratio:.1f}× {peer}", va="center", size=8)
        largest = max(largest, 1 + max(widths, default=0))
    axes.set(xscale="log", title=title(results), xlabel="speed-up over the fastest peer")
    axes.set_xlim(right=3 * largest)
    axes.set_xticks([tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick < 3 * largest])
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_yticks(range(len(works)), works)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=130)
