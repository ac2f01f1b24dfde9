"""The cuts and the NMS between a head's outputs and its detections."""

import pytest
import torch

from unihead_models import create_model
from unihead_models.parts import postprocess
from unihead_models.parts.postprocess import Limits, best_pairs, dense_detections

EXTENTS = torch.tensor([[100, 100]])


@pytest.mark.parametrize("limit", [1, 7, 40, 1000])
def test_best_pairs_are_those_of_a_full_sort(limit):
    logits = torch.randn(2, 30, 5)
    scores, index, labels = best_pairs(logits, limit)
    expected = logits.flatten(1).sort(descending=True)
    torch.testing.assert_close(scores, expected.values[:, :limit].sigmoid())
    assert torch.equal(index * 5 + labels, expected.indices[:, :limit])


def test_each_level_keeps_a_thousand_pairs_before_centerness(monkeypatch):
    monkeypatch.setattr(Limits, "pairs_per_level", Limits().pairs_per_level)
    corners = torch.cartesian_prod(torch.arange(40.0), torch.arange(40.0))
    boxes = torch.cat([corners, corners + 1], -1)[None]  # None overlaps another.
    logits = torch.linspace(3, -1, 1600).view(1, -1, 1)
    centerness = -3 * logits[..., 0]  # It favours exactly those that the cut drops.
    (found,) = dense_detections(logits, boxes, centerness, [1500, 100], EXTENTS, 0.5, Limits(5000))
    kept = (found["boxes"][:, 0] * 40 + found["boxes"][:, 1]).long()
    assert sorted(kept.tolist()) == [*range(1000), *range(1500, 1600)]


def test_a_higher_limit_also_lets_more_pairs_through():
    corners = torch.cartesian_prod(torch.arange(40.0), torch.arange(40.0))
    boxes, logits = torch.cat([corners, corners + 1], -1)[None], torch.rand(1, 1600, 1)
    (found,) = dense_detections(logits, boxes, None, [1600], EXTENTS, 0.5, Limits(1500))
    assert len(found["boxes"]) == 1500


@pytest.mark.parametrize(("mean", "spread"), [(-9, 60), (-5, 60), (0, 60), (0, 12), (0, 1)])
def test_the_cpus_shortcuts_change_nothing(mean, spread, monkeypatch):
    """From no confident pair to thousands, of which NMS leaves most or few."""
    logits = torch.randn(2, 900, 5) + torch.tensor([mean, mean - 1.0])[:, None, None]
    corners = spread * torch.rand(2, 900, 2)
    boxes = torch.cat([corners, corners + 10], -1)
    arguments = logits, boxes, torch.randn(2, 900), [700, 200], EXTENTS.repeat(2, 1), 0.5
    found = dense_detections(*arguments)
    monkeypatch.setattr(postprocess, "is_free_to_read", lambda tensor: False)
    torch.testing.assert_close(found, dense_detections(*arguments))


def test_the_threshold_comes_before_centerness_and_classes_never_suppress_each_other():
    logits = torch.tensor([[[0.06, 0.9, 0.04]]]).logit()
    boxes = torch.tensor([[[-5.0, 10, 120, 50]]])
    (found,) = dense_detections(logits, boxes, torch.zeros(1, 1), [1], EXTENTS, 0.5)
    assert found["labels"].tolist() == [1, 0]
    assert found["scores"].tolist() == pytest.approx([0.45, 0.03])
    assert found["boxes"].tolist() == [[0, 10, 100, 50]] * 2


@pytest.mark.parametrize(
    ("family", "threshold"), [("reppoints", 0.5), ("retinanet", 0.5), ("fcos", 0.6), ("gfl", 0.6)]
)
def test_nms_thresholds(family, threshold):
    model = create_model(f"{family}_r18", 1).eval()
    torch.nn.init.constant_(model.class_predictor.bias, 0)

    def survivors(iou):
        def two_kinds_of_box(regression, grid):
            boxes = torch.tensor([0.0, 0, 20, 20]).repeat(*regression.shape[:2], 1)
            boxes[:, 0, 2] *= iou
            return boxes

        model.decode = two_kinds_of_box
        with torch.no_grad():
            return len(model([torch.rand(3, 32, 32)])[0]["boxes"])

    assert (survivors(threshold - 0.01), survivors(threshold + 0.01)) == (2, 1)
