"""Opening the authors' files. test_conformance.py checks the values that they give."""

import argparse
import pathlib

import pytest
import torch

from unihead_models import create_model, load_released
from unihead_models.detectors.factory import parse_name
from unihead_models.storage.released import released_keys


def released_form(name):
    model = create_model(name, 3)
    state = model.state_dict()
    return model, {released_keys(parse_name(name), key)[0]: state[key] for key in state}


@pytest.fixture(scope="module")
def atss():
    return released_form("atss_r18")


def test_mmdetection_file(atss, tmp_path):
    model, state = atss
    assert "bbox_head.cls_convs.3.gn.weight" in state
    meta = {"CLASSES": ("a", "b", "c"), "config": "model = dict()", "epoch": 12}
    torch.save({"meta": meta, "state_dict": state, "optimizer": {}}, tmp_path / "epoch_12.pth")
    loaded = load_released("atss_r18", tmp_path / "epoch_12.pth")
    assert (loaded.num_classes, loaded.training) == (3, False)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_tsst_file_in_the_old_format(tmp_path):
    model, state = released_form("tsst_r18")
    content = {"model": state, "args": argparse.Namespace(lr=2e-4), "epoch": 49}
    torch.save(content, tmp_path / "checkpoint.pth", _use_new_zipfile_serialization=False)
    loaded = load_released("tsst_r18", str(tmp_path / "checkpoint.pth"))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_half_precision_from_a_wrapped_model(atss):
    model, state = atss
    loaded = load_released("atss_r18", {f"module.{key}": x.half() for key, x in state.items()})
    assert torch.equal(loaded.box_predictor.weight, model.box_predictor.weight.half().float())


def test_every_misfit_is_named_as_the_file_names_it(atss):
    state = atss[1] | {"bbox_head.extra": torch.ones(1), "bbox_head.atss_reg.bias": torch.ones(5)}
    del state["neck.fpn_convs.3.conv.bias"]
    expected = (
        r"Missing: neck.fpn_convs.3.conv.bias\. Unexpected: bbox_head.extra\. "
        r"Wrong shape: bbox_head.atss_reg.bias \(5,\) for \(4,\)"
    )
    with pytest.raises(ValueError, match=expected):
        load_released("atss_r18", state)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gfl_r18", "Missing: bbox_head.gfl_cls.weight.*Unexpected: bbox_head.atss_cls.weight"),
        ("atss_unihead_r18", r"Missing: bbox_head.stem.weight.* and \d+ more"),
        ("mask_rcnn_r18", "released no MaskRCNN"),
    ],
)
def test_another_models_checkpoint(atss, name, message):
    with pytest.raises(ValueError, match=message):
        load_released(name, atss[1])


def test_no_code_in_a_file_is_run(tmp_path):
    class LeavesAMark:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "mark",)

    torch.save({"state_dict": {}, "meta": LeavesAMark()}, tmp_path / "file.pth")
    with pytest.raises(ValueError, match=r"file.pth is not a checkpoint.*would run"):
        load_released("atss_r18", tmp_path / "file.pth")
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04cut short"])
def test_a_damaged_file(content, tmp_path):
    (tmp_path / "file.pth").write_bytes(content)
    with pytest.raises(ValueError, match=r"file.pth is not a checkpoint"):
        load_released("atss_r18", tmp_path / "file.pth")


def test_something_else():
    with pytest.raises(ValueError, match=r"expected a state dict.*\['ema'\]"):
        load_released("atss_r18", {"ema": {}})
