"""Runs docs/training.md's walk-through and snippets, and checks its other commands."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.models.samples import OBJECTS, confident_model, picture, status_of, write_coco
from unihead_models.deploy import export
from unihead_models.training import start, train

PAGE = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")


def section(heading):
    return PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def commands(heading):
    lines = re.findall(r"^unihead (.*)", section(heading), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_from_a_folder_to_a_deployed_model(monkeypatch, tmp_path):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    write_coco(tmp_path / "photos")
    picture(OBJECTS[0], size=(128, 96)).save("photo.jpg")
    # In place of a download and many epochs: weights that already find things.
    model = confident_model(num_dat=0, num_cit=0)
    monkeypatch.setattr(start, "from_imagenet", lambda card: model)
    brief = ["--epochs", "1", "--image-size", "48", "64", "--lr", "1e-7"]
    for command in commands("From a folder to a deployed model") + commands("Evaluating"):
        assert status_of(*command, *(brief if command[0] == "train" else [])) == 0, command

    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(snippet, names)
    found = names["found"]
    deployed = [names["boxes"] / names["scale"], names["scores"], names["labels"]]
    assert names["target"]["boxes"].tolist() == [box for _, box in OBJECTS[0]]
    assert export.count_matches([found.boxes, found.scores, found.labels], deployed) > 10
    np.testing.assert_allclose(deployed[1][0], found.scores[0], atol=1e-3)
    shutil.rmtree(tmp_path / "runs")


def test_the_papers_commands_name_real_models_and_options(monkeypatch):
    jobs = []
    monkeypatch.setattr(train, "train", lambda job, machine: jobs.append(job))
    rows = [line for line in section("The papers' results").splitlines() if line.startswith("|")]
    for arguments in re.findall("`(.*?)`", "\n".join(rows)):
        model = ["retinanet_unihead_r50"] if arguments.startswith("-o") else []
        assert status_of("train", *model, *arguments.split(), "--data", "coco") == 0
    assert len(jobs) > 40
    for job in jobs:
        if job.options:  # They do not depend on the backbone, so the smallest will do.
            built = confident_model(job.model.replace("r50", "r18"), **job.options)
            assert job.options.items() <= built.options.items()
