"""Pascal VOC's average precision, at an IoU of 0.5.

Unlike in COCO's rules, a detection goes to the object that it overlaps most, even if that one is
taken, and a box includes the pixels at both of its ends.
"""

from collections.abc import Sequence

import numpy as np
from pycocotools import mask as mask_utils

from unihead_models.data.dataset import DetectionDataset
from unihead_models.deploy.detections import Detections
from unihead_models.evaluation.coco import to_xywh

_MIN_IOU = 0.5
_FALSE, _TRUE, _IGNORED = 0, 1, 2


def score_voc(
    dataset: DetectionDataset, found: Sequence[Detections]
) -> list[tuple[float, float] | None]:
    """Return each class's AP by the 2007 and the 2012 rule, or None if it has no objects."""
    outcomes = np.concatenate([_match(dataset, index, image) for index, image in enumerate(found)])
    labels = np.concatenate([image.labels for image in found])
    order = np.argsort(-np.concatenate([image.scores for image in found]), kind="stable")
    order = order[outcomes[order] != _IGNORED]
    hits, labels = outcomes[order] == _TRUE, labels[order]
    totals = np.bincount(dataset.labels[~dataset.difficult], minlength=len(dataset.classes))
    return [
        _average_precisions(hits[labels == label], total) if total else None
        for label, total in enumerate(totals)
    ]


def _match(dataset: DetectionDataset, index: int, found: Detections) -> np.ndarray:
    rows = dataset.objects_of(index)
    outcomes = np.full(len(found), _FALSE)
    if not len(rows) or not len(found):
        return outcomes
    ours, theirs = (to_xywh(b) + np.array([0, 0, 1, 1]) for b in (found.boxes, dataset.boxes[rows]))
    overlaps = mask_utils.iou(ours, theirs, [False] * len(rows))
    overlaps[found.labels[:, None] != dataset.labels[rows]] = 0
    taken = set()
    for detection in np.argsort(-found.scores, kind="stable"):
        nearest = overlaps[detection].argmax()
        if overlaps[detection, nearest] < _MIN_IOU:
            continue
        if dataset.difficult[rows[nearest]]:
            outcomes[detection] = _IGNORED
        elif nearest not in taken:
            outcomes[detection] = _TRUE
            taken.add(nearest)
    return outcomes


def _average_precisions(hits: np.ndarray, objects: int) -> tuple[float, float]:
    """Average the best precision at or past each recall: 11 recalls in 2007, all in 2012."""
    found = np.cumsum(hits)
    precision = found / np.arange(1, len(hits) + 1)
    envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0.0)
    # In whole numbers, since 3 / 10 falls short of 3 * 0.1.
    tenths = np.searchsorted(found * 10, np.arange(11) * objects)
    return float(envelope[tenths].mean()), float(envelope[:-1][hits].sum() / objects)
