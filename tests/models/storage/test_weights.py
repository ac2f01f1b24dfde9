import json
import lzma
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.conformance import seeded
from tests.models.samples import (
    OBJECTS,
    coco_document,
    confident_model,
    picture,
    unihead,
    write_coco,
)
from unihead_models import load, predict
from unihead_models.errors import UserError
from unihead_models.storage.weights import ModelCard, load_checkpoint, save
from unihead_models.training.start import from_detector


@pytest.fixture(scope="module")
def version_1(tmp_path_factory):
    """A whole model's file, which is tiny once compressed because its weights repeat."""
    path = tmp_path_factory.mktemp("weights") / "v1.safetensors"
    path.write_bytes(
        lzma.decompress(Path(__file__).with_name("weights_v1.safetensors.xz").read_bytes())
    )
    yield path
    path.unlink()


def test_version_1_opens_and_detects_what_it_always_did(version_1):
    """Never regenerate this file: if a key or a layout changes, `load` must translate."""
    model = load(version_1)
    options = {"num_dat": 1, "num_cit": 1}
    card = ModelCard("gfl_unihead_r18", ["cat", "犬"], (48, 64), options, pixel_range=(0, 0))
    assert model.card == card
    assert (model.classes, model.training) == (["cat", "犬"], False)
    found = predict(model, picture(OBJECTS[0]))
    assert found.scores[:4] == pytest.approx([0.4412, 0.4412, 0.4405, 0.4394], abs=2e-4)
    assert sorted(found.boxes[:2, 2]) == pytest.approx([12.42, 20.55], abs=0.02)


@pytest.mark.parametrize("name", ["tsst_r18", "mask_rcnn_unihead_r18"])
def test_saving_and_loading_changes_nothing(tmp_path, name):
    model = confident_model(name)
    save(model, path := tmp_path / "model.safetensors")
    loaded = load(path)
    assert loaded.card == model.card
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    path.unlink()


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({}, r"\d+ missing, such as backbone.*; 1 left over, such as stray"),
        ({"format_version": "3"}, "has format version 3, and this release reads up to 2"),
        ({"classes": "cat"}, "lacks the header"),
        ({"model": "yolo"}, "unknown model 'yolo'"),
        ({"options": '{"pretrained_backbone": true}'}, "Cannot create"),
    ],
)
def test_a_file_that_does_not_fit(tmp_path, version_1, header, message):
    with safe_open(version_1, "pt") as file:
        header = file.metadata() | header
    save_file({"stray": torch.zeros(1)}, tmp_path / "other.safetensors", header)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "other.safetensors")


def test_a_misshapen_tensor_and_a_cut_file(tmp_path, version_1):
    with safe_open(version_1, "pt") as file:
        header = file.metadata() | {"classes": '["a", "b", "c"]'}
    save_file(load_file(version_1), path := tmp_path / "other.safetensors", header)
    with pytest.raises(UserError, match="2 of another shape"):
        load(path)
    path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(UserError, match="not a whole safetensors file"):
        load(path)


def test_version_1_is_saved_as_version_2(tmp_path, version_1):
    save(old := load(version_1), path := tmp_path / "copy.bin")
    assert (load(path).card, load(path).card.read_from_version) == (old.card, 2)
    assert load_checkpoint(path, "gfl_unihead_r18", {}).classes == old.classes


@pytest.mark.parametrize("damage", ["a bit", "a class", "the version", "the checksum's key"])
def test_damaged_weights_are_refused(tmp_path, damage):
    save(confident_model("gfl_test_resnet"), path := tmp_path / "model.safetensors")
    whole = path.read_bytes()
    damaged = {
        "a bit": whole[:-9999] + bytes([whole[-9999] ^ 1]) + whole[-9998:],
        "a class": whole.replace(b"cat", b"bat", 1),
        "the version": whole.replace(b'"format_version":"2"', b'"format_version":"1"'),
        "the checksum's key": whole.replace(b"sha256", b"sha257"),
    }
    path.write_bytes(damaged[damage])
    with pytest.raises(UserError, match="is damaged"):
        load(path)


def test_weights_are_not_taken_for_another_model(version_1):
    with pytest.raises(UserError, match="holds a gfl_unihead_r18, not a atss_unihead_r18"):
        load_checkpoint(version_1, "atss_unihead_r18", {})


def write_released(path, name):
    keys = Path(seeded.__file__).with_name(f"{name}.keys.txt")
    torch.save({"state_dict": seeded.state_dict(keys)}, path)
    return path


def test_the_authors_checkpoint_is_scored_and_fine_tuned(capsys, tmp_path):
    name, classes = "fcos_unihead_r50", list("abcde")
    checkpoint = write_released(tmp_path / "authors.pth", name)
    data = write_coco(tmp_path, coco_document(OBJECTS[:1], classes))
    command = ["eval", checkpoint, "--model", name, "--data", data, "--image-size", 48, 64]
    assert list(json.loads(unihead(capsys, *command, "--json").out)["per_class"]) == classes

    tuned = from_detector(ModelCard(name, ["yak"], (48, 64)), checkpoint)
    assert tuned.card.options == {"caffe_style": True}  # or the saved run would see RGB input
    released = torch.load(checkpoint)["state_dict"]
    assert torch.equal(tuned.backbone.body.conv1.weight, released["backbone.conv1.weight"])
    checkpoint.unlink()


@pytest.mark.parametrize(
    ("count", "expected"),
    [(80, {0: "person", 11: "stop sign"}), (91, {1: "person", 90: "toothbrush"})],
)
def test_the_authors_classes_are_cocos(monkeypatch, tmp_path, count, expected):
    released = torch.nn.Module()
    released.num_classes, released.options = count, {}
    monkeypatch.setattr("unihead_models.storage.weights.load_released", lambda *_: released)
    (tmp_path / "authors.pth").touch()
    classes = load_checkpoint(tmp_path / "authors.pth", "tsst_r50", {}).classes
    assert {label: classes[label] for label in expected} == expected
