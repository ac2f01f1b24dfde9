"""An unfinished run of release 034dce4, which wrote format version 1. Never regenerate it.

It was killed after the first of its two epochs. It compresses so well because it started from
constant weights, which are left out. `unbroken.csv` is the log of the same run left alone.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.models.samples import unihead
from tests.models.training.runs import (
    brief_training,
    read_log,
    scored_ids,
    write_times,
    write_undivided,
)
from unihead_models import load, predict
from unihead_models.data import load_dataset
from unihead_models.data.contrast import RANGE_OF_THE_TYPE

HELD_OUT = {5, 8}  # Their ids. Today's rule holds out two of its training images as well.
LABELS = shutil.ignore_patterns("labels.json")


@pytest.fixture(autouse=True)
def _in_its_folder(monkeypatch, tmp_path):
    with tarfile.open(Path(__file__).with_name("run_v1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    settings = json.loads(Path("run/settings.json").read_text())
    Path("run/settings.json").write_text(json.dumps(settings | {"data": str(tmp_path / "data")}))
    yield
    shutil.rmtree(tmp_path)


def test_it_resumes_and_ends_as_it_would_have(capsys, tmp_path):
    command = brief_training("data", "run", "--weights", "start.safetensors", "--epochs", 2)
    assert "Resuming after epoch 1" in unihead(capsys, *command).err
    log, before = read_log(Path("run")), write_times(Path("run"))
    assert "Finished" in unihead(capsys, *command).err
    assert write_times(Path("run")) == before
    Path("unbroken.csv").rename("log.csv")
    for ours, theirs in zip(log, read_log(tmp_path), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)

    copy = shutil.copy("run/last.safetensors", "copy.safetensors")
    assert load(copy).card.read_from_version == 2
    assert load(copy).card.pixel_range == RANGE_OF_THE_TYPE
    assert scored_ids(capsys, tmp_path, copy, "--data", "data") == HELD_OUT


@pytest.mark.parametrize("split", [[], ["--split", "val"]])
def test_it_is_scored_on_its_own_fifth(capsys, tmp_path, split):
    assert len(load_dataset("data", "val")) > len(HELD_OUT)
    copy = shutil.copy("run/best.safetensors", "copy.safetensors")
    for weights in ("run", copy):
        assert scored_ids(capsys, tmp_path, weights, "--data", "data", *split) == HELD_OUT
    assert len(scored_ids(capsys, tmp_path, copy, "--data", "data", "--split", "all")) == 10


def test_data_that_has_grown_needs_a_split(capsys, tmp_path):
    write_undivided(Path("data"), 30)
    assert "--split" in scored_ids(capsys, tmp_path, "run", "--data", "data")


def test_weights_tuned_from_it_know_its_images_too(capsys, tmp_path):
    assert unihead(capsys, *brief_training("data", "tuned", "--weights", "run")).status == 0
    shutil.copytree("data", write_undivided(Path("grown"), 12), dirs_exist_ok=True, ignore=LABELS)
    assert scored_ids(capsys, tmp_path, "tuned", "--data", "grown") == HELD_OUT | {11, 12}
    for file in Path("data").glob("*.png"):
        Image.open(file).save(file, compress_level=0)
    assert "have been saved again" in scored_ids(capsys, tmp_path, "tuned", "--data", "data")


@pytest.mark.parametrize("filler", [b"\xff", b"\0"])
def test_its_damaged_weights_are_refused_without_a_checksum(capsys, filler):
    whole = Path("run/best.safetensors").read_bytes()
    Path("run/best.safetensors").write_bytes(whole[: len(whole) // 2].ljust(len(whole), filler))
    assert "is damaged" in unihead(capsys, "eval", "run", "--data", "data").err


@pytest.mark.parametrize("split", [[], ["--split", "val"]])
def test_its_results_files_are_scored_on_its_own_fifth(capsys, split):
    objects = json.loads(Path("data/labels.json").read_text())["annotations"]
    found = [entry | {"score": 1} for entry in objects if entry["image_id"] in HELD_OUT]
    Path("found.json").write_text(json.dumps(found))
    scoring = ["eval", "--detections", "found.json", "--data", "data", "--json", *split]
    scores = json.loads(unihead(capsys, *scoring).out)
    assert (scores["images"], scores["AP"]) == (len(HELD_OUT), pytest.approx(1))


@pytest.mark.parametrize("grey", [np.uint16(13107), np.float32(0.2)])
def test_its_weights_see_deep_images_as_they_always_did(grey):
    model, seen = load("run"), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(float(inputs[0][0].max())))
    predict(model, Image.fromarray(np.eye(48, 64, dtype=grey.dtype) * grey))
    assert seen == pytest.approx([0.2])
