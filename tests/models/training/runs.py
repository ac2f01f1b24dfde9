"""Making, reading and comparing the folders of runs."""

import csv
import json
import signal
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from tests.models.samples import coco_document, picture, unihead
from unihead_models.training.recorder import Recorder

SMALLEST = "gfl_unihead_test_resnet"


def brief_training(data, out, *more):
    """The arguments of a run of one epoch that takes under a second."""
    start = [] if "--weights" in more else ["--from-scratch"]
    no_tower = ["-o", "num_stems=0", "-o", "num_dat=0", "-o", "num_cit=0"] if start else []
    recipe = ["--epochs", 1, "--batch-size", 4, "--image-size", 48, 64]
    return ["train", SMALLEST, "--data", data, "--out", out, *start, *no_tower, *recipe, *more]


def write_undivided(folder, count, prefix="scan", shift=0):
    """Images that all differ, with one object each and no splits."""
    objects = [
        [(n % 2, [2 + n % 20, 4 + n // 20 + shift, 30 + 2 * (n % 16), 40])] for n in range(count)
    ]
    document = coco_document(objects)
    folder.mkdir(exist_ok=True)
    for number, entry in enumerate(document["images"]):
        entry["file_name"] = f"{prefix}{number}.png"
        picture(objects[number]).save(folder / entry["file_name"])
    (folder / "labels.json").write_text(json.dumps(document))
    return folder


@contextmanager
def stopped_after_one_epoch():
    write = Recorder._write_epoch

    def write_and_stop(recorder):
        signal.raise_signal(signal.SIGTERM)
        write(recorder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recorder, "_write_epoch", write_and_stop)
        yield


def scored_ids(capsys, tmp_path, *arguments):
    """Run `unihead eval`, and return the ids of the images that it scored, or its error."""
    results = tmp_path / "results.json"
    outcome = unihead(capsys, "eval", *arguments, "--results", results, "--json")
    if outcome.status:
        return outcome.err
    ids = set(json.loads((tmp_path / "results.json.images").read_text())["image_ids"])
    assert json.loads(outcome.out)["images"] == len(ids)
    return ids


def read_log(run):
    with (run / "log.csv").open() as file:
        return [
            {key: float(value) for key, value in row.items() if key != "seconds"}
            for row in csv.DictReader(file)
        ]


def assert_same_run(run, expected):
    assert read_log(run) == read_log(expected)
    for name in ("best.safetensors", "last.safetensors"):
        torch.testing.assert_close(
            load_file(run / name), load_file(expected / name), atol=0, rtol=0
        )
    assert {file.name for file in run.iterdir()} == {file.name for file in expected.iterdir()}


def write_times(run):
    return {file.name: file.stat().st_mtime_ns for file in run.iterdir()}
