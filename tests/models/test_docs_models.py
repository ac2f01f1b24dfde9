"""Runs docs/models.md's snippet, and checks that its lists are whole."""

import re
from pathlib import Path

import pytest
import torch

from unihead_models import create_model, list_models
from unihead_models.backbones.catalog import BACKBONES
from unihead_models.detectors.factory import FAMILIES

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")


def test_the_snippet_runs():
    (snippet,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    names = {}
    exec(snippet, names)
    assert all(loss.isfinite() for loss in names["losses"].values())
    assert [set(found) for found in names["detections"]] == [{"boxes", "scores", "labels"}] * 2


def test_every_name_is_listed():
    assert f"gives all {len(list_models())}." in PAGE
    for name in (*FAMILIES, *(f"{b.architecture}.{b.tag}" for b in BACKBONES.values())):
        assert f"`{name}`" in PAGE


@pytest.mark.parametrize("name", ["atss_unihead_r18", "tsst_r18"])
def test_every_option_is_listed(name):
    with pytest.raises(TypeError) as refusal, torch.device("meta"):
        create_model(name, nonsense=1)
    for option in str(refusal.value).split("its options are ")[1].split(", "):
        assert f"`{option}`" in PAGE
