"""`python -m benchmarks.document`: rewrites the docs' measured tables and the chart."""

import re
from pathlib import Path

from benchmarks.harness import store
from benchmarks.report import chart, headline, tables

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
README = PAGE.parent.with_name("README.md")
MARKER = "<!-- The rest is written by `python -m benchmarks.document`. -->\n"


def committed_runs() -> list[tables.Results]:
    """Those that goals are judged on come first, and among them a GPU's."""
    files = sorted(store.COMMITTED.glob("*.json"))
    runs = [run for path in files for run in store.read(path)["runs"].values()]
    return sorted(runs, key=lambda run: (not run["judged"], run["machine"]["device"] == "cpu"))


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return "\n".join([introduction + MARKER, *map(tables.section, committed_runs())])


def readme() -> str:
    on_cpu = next(run for run in committed_runs() if run["machine"]["device"] == "cpu")
    old_table = re.escape(tables.table(headline.HEADER, [])) + r"(\n\|.*)*"
    return re.sub(old_table, headline.headline_table(on_cpu), README.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    README.write_text(readme(), encoding="utf-8")
    chart.draw(committed_runs()[0], PAGE.with_name("speed.png"))
