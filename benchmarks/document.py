"""`python -m benchmarks.document`: rewrites the tables of docs/performance.md from the results."""

from pathlib import Path

from benchmarks import report, store

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
MARKER = "<!-- The rest is written by `python -m benchmarks.document`. -->\n"


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    files = sorted(store.COMMITTED.glob("*.json"))
    runs = [run for path in files for run in store.read(path)["runs"].values()]
    runs.sort(key=lambda run: (not run["judged"], run["machine"]["device"] == "cpu"))
    return "\n".join([introduction + MARKER, *map(report.section, runs)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
