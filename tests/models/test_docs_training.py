"""Runs docs/training.md's walk-through and snippets."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import unihead_models
from tests.models.samples import (
    OBJECTS,
    confident_model,
    picture,
    status_of,
    write_video,
    write_yolo,
)
from unihead_models.deploy import export
from unihead_models.training import start

PAGE = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")


def commands(text):
    lines = re.findall(r"^unihead (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_from_a_folder_to_a_deployed_model(monkeypatch, tmp_path):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    write_yolo(tmp_path / "photos")
    write_video("clip.mp4", list(map(picture, OBJECTS)))
    picture(OBJECTS[0], size=(128, 96)).save("photo.jpg")
    # In place of a download and many epochs: weights that already find things.
    model = confident_model(num_dat=0, num_cit=0)
    monkeypatch.setattr(start, "from_imagenet", lambda card: model)
    monkeypatch.setattr(model, "ease_start", lambda: None)
    brief = ["--epochs", "1", "--image-size", "48", "64", "--lr", "1e-7"]
    for command in commands(PAGE.split("\n## Results on BCCD")[0]):
        assert status_of(*command, *(brief if command[0] == "train" else [])) == 0, command
    assert len(Path("found/clip.mp4.jsonl").read_text().splitlines()) == len(OBJECTS)

    train, shorter = unihead_models.train, {"epochs": 1, "image_size": (48, 64), "lr": 1e-7}
    monkeypatch.setattr(unihead_models, "train", lambda *a, **k: train(*a, **k | shorter))
    names = {}
    for snippet in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(snippet, names)
    found = names["found"]
    deployed = [names["boxes"] / names["scale"], names["scores"], names["labels"]]
    np.testing.assert_allclose(names["target"]["boxes"], [box for _, box in OBJECTS[0]], atol=1e-4)
    assert export.count_matches([found.boxes, found.scores, found.labels], deployed) > 10
    np.testing.assert_allclose(deployed[1][0], found.scores[0], atol=1e-3)
    shutil.rmtree(tmp_path / "runs")
