"""Pascal VOC's rules, on cases worked out by hand."""

import numpy as np
import pytest

from tests.models.samples import write_voc
from unihead_models.data import load_dataset
from unihead_models.deploy.detections import Detections
from unihead_models.evaluation.report import Report

A, B, C, ELSEWHERE = [0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9], [0, 30, 9, 39]


def figures(tmp_path, objects, detected, edit=str):
    """Score one image of cats, whose detections are given best first."""
    write_voc(tmp_path, edit, objects=[[(0, box) for box in objects]])
    boxes, count = np.array(detected, float).reshape(-1, 4), len(detected)
    found = Detections(boxes, np.linspace(0.9, 0.1, count), np.zeros(count, int), ["cat"])
    return Report(load_dataset(tmp_path, "val"), [found]).figures()


def test_the_2007_and_2012_rules(tmp_path):
    # Precision is 1 at a recall of 1/3, and 2/4 at 2/3. The second A is a duplicate.
    scores = figures(tmp_path, [A, B, C], [A, A, ELSEWHERE, B])
    assert scores["mAP_voc07"] == pytest.approx((4 * 1 + 3 * 0.5) / 11)
    assert scores["mAP_voc12"] == pytest.approx((1 + 0.5) / 3)
    assert scores["per_class"]["cat"]["AP_voc12"] == scores["mAP_voc12"]


def test_later_precision_lifts_earlier(tmp_path):
    scores = figures(tmp_path, [A, B], [ELSEWHERE, A, B])
    assert [scores["mAP_voc07"], scores["mAP_voc12"]] == pytest.approx([2 / 3, 2 / 3])


def test_boxes_include_both_end_pixels(tmp_path):
    scores = figures(tmp_path, [A], [[0, 0, 9, 4]])  # 5 of 10 rows, where COCO sees 4 of 9
    assert (scores["mAP_voc12"], scores["AP50"]) == (1, 0)


def test_a_detection_does_not_fall_back_on_its_second_best_object(tmp_path):
    scores = figures(tmp_path, [A, [1, 0, 10, 9]], [A, A])
    assert (scores["mAP_voc12"], scores["AP50"]) == (0.5, pytest.approx(1))


@pytest.mark.parametrize("detected", [[B], [A, B]], ids=["missed", "found"])
def test_a_difficult_object_counts_neither_way(tmp_path, detected):
    scores = figures(
        tmp_path, [A, B], detected, lambda xml: xml.replace("<difficult>0", "<difficult>1", 1)
    )
    assert [scores[name] for name in ("mAP_voc07", "mAP_voc12", "AP")] == pytest.approx([1, 1, 1])


def test_no_detections_score_zero(tmp_path):
    scores = figures(tmp_path, [A], [])
    assert (scores["mAP_voc07"], scores["mAP_voc12"], scores["AP"]) == (0, 0, 0)
