"""Reading and comparing the folders of runs."""

import csv

import torch
from safetensors.torch import load_file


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
