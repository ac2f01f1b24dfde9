import json
import re

import numpy as np
import pytest
import torch

from tests.models.samples import CLASSES, OBJECTS, confident_model, picture, unihead
from unihead_models import predict
from unihead_models.deploy import export
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.weights import save
from unihead_ops import deform_conv2d

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

OTHER_FAMILIES = ["retinanet", "freeanchor", "fcos", "atss", "gflv2", "reppoints"]
SMALL_TOWER = {"num_dat": 1, "num_cit": 1}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gfl_unihead_r18", SMALL_TOWER),
        pytest.param("tsst_r18", {"num_shared": 1, "num_split": 1}, marks=pytest.mark.slow),
        *(
            pytest.param(f"{family}_unihead_r18", SMALL_TOWER, marks=pytest.mark.slow)
            for family in OTHER_FAMILIES
        ),
        # Its backbone needs padding, so its layers take a mask.
        pytest.param("deformable_detr_test_convnext", {"num_shared": 2}, marks=pytest.mark.slow),
        pytest.param("gfl_swin_t", {}, marks=pytest.mark.slow),
    ],
)
def test_the_file_agrees_with_pytorch_at_other_sizes(capsys, tmp_path, name, options):
    model, file = confident_model(name, **options), tmp_path / "model.onnx"
    save(model, tmp_path / "model.safetensors")
    outcome = unihead(
        capsys, "export", tmp_path / "model.safetensors", file, "--image-size", 96, 128
    )
    assert (outcome.status, outcome.out) == (0, ""), outcome.err
    assert "ONNX Runtime agrees with PyTorch" in outcome.err
    assert re.search(r"s  Tracing the .*s  Simplifying .*s  Checking ", outcome.err, re.DOTALL)
    assert {node.domain for node in onnx.load(file).graph.node} == {""}
    assert b"site-packages" not in file.read_bytes()

    session = onnxruntime.InferenceSession(file)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    for size in ((70, 141), (200, 97)):
        image = torch.rand(3, *size)
        with torch.no_grad():
            (found,) = model([image])
        expected = [found[key].numpy() for key in ("boxes", "scores", "labels")]
        actual = session.run(["boxes", "scores", "labels"], {"image": image.numpy()})
        assert export.count_matches(expected, actual) >= 0.95 * len(actual[0]) > 10
        assert (np.diff(actual[1]) <= 0).all()


@pytest.mark.parametrize(
    "name", ["gfl_test_resnet", pytest.param("tsst_test_resnet", marks=pytest.mark.slow)]
)
def test_the_file_applies_the_controls(capsys, tmp_path, name):
    options = {"num_shared": 1, "num_split": 0} if name.startswith("tsst") else {}
    model, file, image = (
        confident_model(name, **options),
        tmp_path / "model.onnx",
        picture(OBJECTS[0]),
    )
    save(model, weights := tmp_path / "model.safetensors")
    found = predict(model, image, 0, nms_iou=0.05, classes="dog")
    threshold = found.scores[1:3].mean()
    controls = ["--threshold", threshold, "--nms-iou", 0.05, "--classes", "dog"]
    assert unihead(capsys, "export", weights, file, *controls).status == 0
    pixels = np.asarray(image, np.float32).transpose(2, 0, 1) / 255
    actual = onnxruntime.InferenceSession(file).run(None, {"image": pixels})
    expected = [found.boxes, found.scores, found.labels]
    assert export.count_matches(expected, actual) == len(actual[0]) == 2


def test_matching_ignores_order_and_nothing_else():
    found = [np.array([[0, 0, 9, 9], [5, 5, 20, 20.0]]), np.array([0.9, 0.5]), np.array([0, 1])]
    assert export.count_matches(found, [output[::-1] for output in found]) == 2
    for position, nudge in enumerate((0.2, 0.002, 1)):
        changed = [output.copy() for output in found]
        changed[position][0] += nudge
        assert export.count_matches(found, changed) == 1
    assert export.count_matches(found, [output[:0] for output in found]) == 0


class Brightest(Detector):
    """A tiny detector whose exported form can be made to differ."""

    def __init__(self, fault):
        super().__init__(backbone=None, num_classes=3)
        self.fault = fault

    def detect(self, image):
        scores = image.amax((1, 2))
        shift = self.fault if torch.onnx.is_in_onnx_export() else 0
        return scores[:, None].expand(3, 4) + shift, scores, torch.arange(3)


def test_a_file_that_disagrees_is_not_written(tmp_path):
    card, sample = confident_model("gfl_r18").card, picture(OBJECTS[0])
    export.export_onnx(card.attach(Brightest(fault=0)), tmp_path / "good.onnx", sample)
    with pytest.raises(UserError, match="only 0 of 6 detections"):
        export.export_onnx(card.attach(Brightest(fault=1)), tmp_path / "bad.onnx", sample)
    assert [file.name for file in tmp_path.iterdir()] == ["good.onnx"]


class Branching(Brightest):
    def detect(self, image):
        return super().detect(image if image.mean() > 0.5 else 1 - image)


def test_a_model_that_cannot_be_traced_gets_a_message(tmp_path):
    model = confident_model("gfl_r18").card.attach(Branching(fault=0))
    with pytest.raises(UserError, match=r"cannot export gfl_r18 to ONNX: .*data-dependent"):
        export.export_onnx(model, tmp_path / "model.onnx")


class Deformable(Brightest):
    def detect(self, image):
        offset = image[None, :2] - 0.5
        return super().detect(deform_conv2d(image[None], offset, torch.eye(3)[..., None, None])[0])


@pytest.mark.parametrize(("release", "has_node"), [("1.23.2", False), ("1.25.0", True)])
def test_an_older_runtime_gets_only_nodes_that_it_has(monkeypatch, tmp_path, release, has_node):
    if has_node and pytest.importorskip("unihead_models.deploy.tracing").opset():
        pytest.skip("this ONNX Runtime has no DeformConv")
    monkeypatch.setattr(onnxruntime, "__version__", release)
    model = confident_model("gfl_r18").card.attach(Deformable(fault=0))
    export.export_onnx(model, file := tmp_path / "model.onnx")
    assert ("DeformConv" in {node.op_type for node in onnx.load(file).graph.node}) == has_node


def test_two_stage_detectors_are_refused(tmp_path):
    with pytest.raises(UserError, match="only one-stage detectors and TSST"):
        export.export_onnx(confident_model("faster_rcnn_r18"), tmp_path / "model.onnx")
