"""Runs docs/training.md's walk-through and snippets."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.models.samples import OBJECTS, confident_model, picture, status_of, write_coco
from unihead_models.deploy import export
from unihead_models.training import start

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
