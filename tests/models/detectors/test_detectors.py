"""Every family trains and predicts in every precision, on whatever a data set can hold."""

import contextlib
import copy
import math
from unittest.mock import Mock

import pytest
import torch

from unihead_models import create_model
from unihead_models.detectors.factory import FAMILIES

CLASSES = 3
SMALL_TOWER = {"num_dat": 1, "num_cit": 1}
SMALL_DECODERS = {"tsst": {"num_shared": 1, "num_split": 1}, "deformable_detr": {"num_shared": 2}}


def small_model(family, unihead=True, **options):
    if family in SMALL_DECODERS:
        return create_model(f"{family}_r18", CLASSES, **SMALL_DECODERS[family], **options)
    if unihead:
        model = create_model(f"{family}_unihead_r18", CLASSES, **SMALL_TOWER, **options)
    else:
        model = create_model(f"{family}_r18", CLASSES, **options)
    if "rcnn" in family:  # Fewer regions, for time.
        model.rpn._post_nms_top_n = {"training": 8, "testing": 8}
        model.roi_heads.detections_per_img = 2
    else:  # Lets an untrained model's scores pass the threshold.
        torch.nn.init.constant_(model.class_predictor.bias, -1)
    return model


def example(height, width, objects):
    boxes = torch.tensor([[0.1, 0.1, 0.9, 0.8], [0.4, 0.3, 1.0, 1.0]])[:objects]
    target = {
        "boxes": boxes * torch.tensor([width, height, width, height]),
        "labels": torch.tensor([CLASSES - 1, 0])[:objects],
        "masks": torch.ones(objects, height, width, dtype=torch.uint8),
    }
    return torch.rand(3, height, width), target


BATCHES = {
    "mixed sizes": [(33, 60, 2), (40, 21, 0)],
    "tiny": [(1, 2, 1)],
    "no objects": [(20, 24, 0), (20, 24, 0)],
}


def batch(name):
    return map(list, zip(*(example(*shape) for shape in BATCHES[name]), strict=True))


def check_step(model, images, targets, precision=contextlib.nullcontext):
    model.train().zero_grad()
    with precision():
        losses = model(images, targets)
    for name, loss in losses.items():
        assert (loss.dtype, loss.shape) == (torch.float32, ()), name
        assert 0 <= loss < math.inf, name
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:  # DDP hangs on a parameter that gets no gradient.
            assert parameter.grad is not None, name
            assert parameter.grad.sum().isfinite(), name
    return sum(losses.values()).item()


def check_prediction(model, images, precision=contextlib.nullcontext):
    with torch.no_grad(), precision():
        detections = model.eval()(images)
    for found, image in zip(detections, images, strict=True):
        boxes, scores, labels = found["boxes"], found["scores"], found["labels"]
        assert len(boxes) == len(scores) == len(labels) > 0
        assert (boxes.dtype, scores.dtype) == (torch.float32, torch.float32)
        assert ((labels >= 0) & (labels < CLASSES)).all()
        assert (scores.diff() <= 0).all()
        assert ((boxes >= 0) & (boxes <= torch.tensor(image.shape[:0:-1]).repeat(2))).all()
        if model.needs_masks:
            assert found["masks"].shape == (len(boxes), 1, *image.shape[1:])


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


@pytest.mark.parametrize("family", FAMILIES)
def test_trains_and_predicts_in_every_precision(family):
    model = small_model(family, **({"dropout": 0.0} if family in SMALL_DECODERS else {}))
    forms = [
        (model, contextlib.nullcontext),
        (model, autocast),
        (copy.deepcopy(model).bfloat16(), contextlib.nullcontext),
    ]
    for name in BATCHES:
        images, targets = batch(name)
        totals = []
        for form, precision in forms:
            torch.manual_seed(0)  # The R-CNNs sample their regions.
            totals.append(check_step(form, images, targets, precision))
            check_prediction(form, images, precision)
        assert totals == pytest.approx([totals[0]] * 3, rel=0.2), name


@pytest.mark.parametrize("family", ["retinanet", "gflv2", "reppoints", "faster_rcnn"])
def test_baseline_heads_train_and_predict(family):
    model = small_model(family, unihead=False)
    images, targets = batch("mixed sizes")
    check_step(model, images, targets)
    check_prediction(model, images)


@pytest.mark.parametrize("family", ["freeanchor", "gflv2", "faster_rcnn", "tsst"])
def test_a_diverged_model_gives_a_nan_loss(family):
    model = small_model(family, unihead=False)
    torch.nn.init.constant_(model.backbone.body.conv1.weight, math.nan)
    assert sum(model(*batch("mixed sizes")).values()).isnan()


@pytest.mark.parametrize("family", ["retinanet", "freeanchor", "fcos", "gflv2", "reppoints"])
def test_assignment_and_losses_never_read_a_value(family):
    """Meta tensors have no values, so whatever would wait for a GPU raises."""
    with torch.device("meta"):
        model = create_model(f"{family}_r18", CLASSES)
    images, targets = batch("mixed sizes")
    losses = model([image.to("meta") for image in images], targets)
    assert all(loss.is_meta for loss in losses.values())


@pytest.mark.parametrize("family", ["retinanet", "fcos", "atss", "gfl", "reppoints"])
def test_a_gpus_dense_box_losses_equal_those_on_the_positives(family, monkeypatch):
    model = small_model(family, unihead=False)
    images, targets = batch("mixed sizes")

    def losses_and_gradient():
        losses = model(images, targets)
        return losses, torch.autograd.grad(sum(losses.values()), list(model.tower.parameters()))

    sparse = losses_and_gradient()
    monkeypatch.setattr("unihead_models.parts.assigners.is_free_to_read", lambda tensor: False)
    torch.testing.assert_close(losses_and_gradient(), sparse)


@pytest.mark.parametrize(
    ("family", "factor"), [("atss", 2), ("fcos", 2), ("tsst", 2), ("retinanet", 1)]
)
def test_divisors_are_averaged_over_processes(family, factor, monkeypatch):
    model = small_model(family, unihead=False, **({"dropout": 0.0} if family == "tsst" else {}))
    image, target = example(96, 96, 2)
    with torch.no_grad():
        alone = model([image], [target])
        # A second process that adds nothing to any sum halves every shared divisor.
        monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
        monkeypatch.setattr(torch.distributed, "all_reduce", lambda value: None)
        together = model([image], [target])
    torch.testing.assert_close(together, {name: factor * loss for name, loss in alone.items()})


def test_from_scratch_trains_everything_even_on_one_tiny_image():
    model = small_model("atss", unihead=False, freeze_backbone=False)
    assert all(parameter.requires_grad for parameter in model.parameters())
    check_step(model, *batch("tiny"))
    check_step(model, *batch("mixed sizes"))
    assert model.backbone.body.bn1.running_mean.any()


def test_a_map_of_one_column_gets_the_right_bfloat16_gradient():
    conv = small_model("atss", unihead=False).neck.p7.conv
    x = torch.randn(2, 256, 3, 1)
    expected = torch.nn.functional.conv2d(x, conv.weight, conv.bias, stride=2, padding=1)
    with autocast():
        ours = conv(x).float()
    gradients = [torch.autograd.grad(y.sum(), conv.weight) for y in (ours, expected)]
    torch.testing.assert_close((ours, gradients[0]), (expected, gradients[1]), atol=0.05, rtol=0.02)


def test_frozen_statistics_stay_put():
    model = small_model("atss", unihead=False)
    check_step(model, *batch("mixed sizes"))
    assert not model.backbone.body.layer4[0].bn1.running_mean.any()


@pytest.mark.parametrize("family", ["gfl", "faster_rcnn", "tsst"])
@torch.no_grad()
def test_limits_are_changed_on_a_copy(family):
    model = create_model(f"{family}_r18", CLASSES, **SMALL_DECODERS.get(family, {})).eval()
    if family == "gfl":  # Small boxes, which NMS leaves alone.
        model.box_predictor.bias.copy_(-2.0 * torch.arange(17).repeat(4))

    def count(detector):
        return len(detector([torch.full((3, 128, 160), 0.5)])[0]["boxes"])

    before = count(model)
    assert count(model.with_limits(350, min_score=0.001)) == 350
    assert count(model.with_limits(7, min_score=0.001)) == 7
    assert count(model) == before == {"gfl": 0, "faster_rcnn": 100, "tsst": 300}[family]


def test_a_transformer_has_a_query_for_each_detection():
    model = small_model("tsst").with_limits(350)
    queries, _ = model.predict(model.pack([torch.rand(3, 128, 160)]))
    assert queries.boxes.shape[2] == 350


def test_gflv2_never_reports_its_spare_class():
    model = small_model("gflv2", unihead=False)
    torch.nn.init.constant_(model.class_predictor.bias[-1:], 10)
    check_prediction(model, [torch.rand(3, 32, 32)])


def test_regions_are_pooled_alike_whatever_image_came_first():
    first = small_model("faster_rcnn", unihead=False).eval()
    second, image = copy.deepcopy(first), torch.rand(3, 64, 64)
    with torch.no_grad():
        first([torch.rand(3, 2, 2)])
        torch.testing.assert_close(first([image]), second([image]))


@pytest.mark.parametrize("family", ["atss", "tsst", "faster_rcnn"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": torch.tensor([[math.nan, 0, 4, 9]])}, r"targets\[0\]\['boxes'\]\[0\] is \[nan"),
        ({"labels": torch.tensor([99])}, r"targets\[0\]\['labels'\]\[0\] is 99"),
    ],
)
def test_a_gpus_targets_are_checked_after_the_forward_pass(monkeypatch, family, change, message):
    model, stream = small_model(family, unihead=False), Mock()
    model.backbone.register_forward_hook(lambda *_: stream.forward() and None)
    monkeypatch.setattr("unihead_models.parts.inputs._is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    image, target = example(16, 16, 1)
    with torch.no_grad(), pytest.raises(ValueError, match=message):
        model([image], [target | change])
    calls = [name for name, *_ in stream.mock_calls]
    assert calls == ["record_event", "forward", "record_event().query"]


class TestBadInput:
    @pytest.fixture(scope="class")
    @staticmethod
    def model():
        return small_model("mask_rcnn", unihead=False)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"boxes": torch.tensor([[5.0, 5, 5, 9]])}, r"targets\[1\]\['boxes'\]\[0\] is \[5.0"),
            ({"boxes": torch.tensor([[0, 0, math.inf, 9]])}, r"targets\[1\]\['boxes'\]\[0\]"),
            ({"boxes": torch.tensor([[math.nan, 0, 4, 9]])}, r"targets\[1\]\['boxes'\]\[0\]"),
            ({"boxes": torch.ones(1, 5)}, r"targets\[1\]\['boxes'\] must have shape \(N, 4\)"),
            ({"boxes": [[0, 0, 4, 4]]}, r"targets\[1\]\['boxes'\] must be a tensor"),
            (
                {"labels": torch.tensor([CLASSES])},
                r"\['labels'\]\[0\] is 3; labels run from 0 to 2",
            ),
            ({"labels": torch.tensor([-1])}, r"targets\[1\]\['labels'\]\[0\] is -1"),
            ({"labels": torch.tensor([0, 1])}, "one for each box"),
            ({"labels": torch.tensor([0.5])}, "must hold integers"),
            ({"labels": None}, r"targets\[1\] has no 'labels'"),
            ({"masks": None}, r"targets\[1\] has no 'masks'"),
            ({"masks": torch.ones(1, 8, 9)}, r"must have shape \(1, 16, 16\)"),
        ],
    )
    def test_targets(self, model, change, message):
        image, target = example(16, 16, 1)
        bad = {key: value for key, value in (target | change).items() if value is not None}
        with pytest.raises((TypeError, ValueError), match=message):
            model([image, image], [target, bad])

    @pytest.mark.parametrize(
        ("images", "targets", "message"),
        [
            ([], [], "images is empty"),
            ([torch.zeros(3, 8, 8, dtype=torch.uint8)], None, r"images\[0\].*uint8"),
            ([torch.zeros(8, 8, 3)], None, r"images\[0\] must have shape \(3, H, W\)"),
            ([torch.zeros(3, 0, 8)], None, r"images\[0\] must have shape"),
            (torch.zeros(3, 8, 8), None, "a list of RGB images"),
            ([torch.zeros(3, 8, 8)], None, r"model.eval\(\)"),
            ([torch.zeros(3, 8, 8)], [], "one per image; got 0"),
        ],
    )
    def test_calls(self, model, images, targets, message):
        with pytest.raises((TypeError, ValueError), match=message):
            model(images, targets)
