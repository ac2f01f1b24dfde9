"""Runs the Python snippets of the pages that need no files, and follows every link."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["README.md", "docs/operators.md", "docs/tower.md"])
def test_snippets_run(page):
    snippets = re.findall(r"```python\n(.*?)```", read(ROOT / page), re.DOTALL)
    assert snippets
    exec("\n".join(snippets), {})


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
