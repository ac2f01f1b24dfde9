"""Checks docs/papers.md's commands and counts."""

import re
from pathlib import Path

import pytest

from benchmarks import flops
from tests.models.samples import confident_model, status_of
from unihead_models.training import train

PAGE = (Path(__file__).parents[2] / "docs" / "papers.md").read_text(encoding="utf-8")


def test_the_papers_commands_name_real_models_and_options(monkeypatch):
    jobs = []
    monkeypatch.setattr(train, "run", jobs.append)
    results = PAGE.split("\n## Results\n")[1].split("\n## ")[0]
    rows = [line for line in results.splitlines() if line.startswith("|")]
    for arguments in re.findall("`(.*?)`", "\n".join(rows)):
        model = ["retinanet_unihead_r50"] if arguments.startswith("-o") else []
        assert status_of("train", *model, *arguments.split(), "--data", "coco") == 0
    assert len(jobs) > 40
    for job in jobs:
        if job.options:  # They do not depend on the backbone, so the smallest will do.
            built = confident_model(job.model.replace("r50", "r18"), **job.options)
            assert job.options.items() <= built.options.items()


@pytest.mark.slow
def test_the_table_of_counts_is_current():
    lines = [flops.markdown_line(flops.compare(row)) for row in flops.ROWS]
    assert "\n".join([flops.header(), *lines]) in PAGE
