"""`python -m benchmarks.document`: rewrites every table and chart that shows committed results."""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import store
from benchmarks.report import chart, gpu_check, headline, host, tables
from benchmarks.report.goals import GOALS, goals_for

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
README = PAGE.parent.with_name("README.md")
MARKER = "<!-- The rest is written by `python -m benchmarks.document`. -->\n"


def _files() -> list[Path]:
    return sorted(store.COMMITTED.glob("*.json"))


def committed_runs() -> list[tables.Results]:
    """Those that goals are judged on come first, and among them a GPU's."""
    runs = [run for path in _files() for run in store.read(path)["runs"].values()]
    return sorted(runs, key=lambda run: (not run["judged"], run["machine"]["device"] == "cpu"))


def pages() -> dict[Path, str]:
    """The text that each page should have."""
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    texts = {PAGE: _paragraphs(introduction + MARKER, *_goals())}
    for path in _files():
        if parts := list(_measurements(path)):
            title = f"# The measurements in `{path.name}`"
            method = "[Performance](../../docs/performance.md) has the workloads and the method."
            texts[path.with_suffix(".md")] = _paragraphs(title, method, MARKER, *parts)
    return texts


def _paragraphs(*parts: str) -> str:
    return "\n\n".join(part.rstrip() for part in parts) + "\n"


def _goals() -> Iterator[str]:
    judged = [run for run in committed_runs() if run["judged"]]
    for title in dict.fromkeys(map(tables.title, judged)):
        runs = [run for run in judged if tables.title(run) == title]
        yield f"### On {title}"
        goals = goals_for(runs[0]["machine"], runs[0]["dtype"])
        yield tables.goal_table(goals, [row for run in runs for row in run["rows"]])
    if rows := [row for path in _files() for row in store.read(path)["host"].values()]:
        yield "### For the host"
        for description in dict.fromkeys(map(host.description, rows)):
            yield description
            yield host.table(row for row in rows if host.description(row) == description)
    if all(run["machine"]["device"] == "cpu" for run in judged):
        yield "### On an H100, in half precision"
        yield tables.goal_table(GOALS["cuda"], [])


def _measurements(path: Path) -> Iterator[str]:
    contents = store.read(path)
    if contents["checks"]:
        yield from ("## Stages", gpu_check.stage_table(contents["checks"], contents["tests"]))
    yield from map(tables.section, contents["runs"].values())
    if contents["tiles"]:
        yield from ("## Tiles", gpu_check.tile_table(contents["tiles"]))


def readme() -> str:
    old_table = re.escape(tables.table(headline.HEADER, [])) + r"(\n\|.*)*"
    new_table = headline.headline_table(committed_runs())
    return re.sub(old_table, new_table, README.read_text(encoding="utf-8"))


if __name__ == "__main__":
    for page, text in (pages() | {README: readme()}).items():
        page.write_text(text, encoding="utf-8")
    chart.draw(committed_runs()[0], PAGE.with_name("speed.png"))
