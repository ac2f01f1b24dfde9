"""Hits, false alarms and misses at an IoU of 0.5, and the score threshold with the best F1."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from unihead_models.data.dataset import DetectionDataset
from unihead_models.deploy.detections import Detections
from unihead_models.evaluation.coco import to_xywh

_MIN_IOU = 0.5
_NOTHING, _IGNORED = -1, -2  # in place of an object's row


class ImageOutcome(NamedTuple):
    """What happened in one image, at the threshold."""

    hits: Detections
    false: Detections
    missed: np.ndarray  # rows of the data set's objects


class Outcomes:
    """Matches detections to objects of the classes `labels`, as COCO's rules do.

    Attributes:
        threshold: The lowest score kept, for the best F1 over all objects. None with no hit.
    """

    def __init__(
        self, dataset: DetectionDataset, found: Sequence[Detections], labels: Sequence[int]
    ) -> None:
        self.dataset, self.labels = dataset, list(labels)
        self._counts = np.isin(dataset.labels, labels) & ~(dataset.crowd | dataset.difficult)
        matches = [self._match(image, dataset.objects_of(n)) for n, image in enumerate(found)]
        scores, rows = np.concatenate([image.scores for image in found]), np.concatenate(matches)
        scored = rows != _IGNORED
        self.threshold = _best_threshold(scores[scored], rows[scored] >= 0, self._counts.sum())
        self._found, self._matches = found, matches

        kept = scores >= (self.threshold or 0)
        detected = np.concatenate([image.labels for image in found])
        chosen = (detected[kept & (rows >= 0)], detected[kept & scored])
        totals = (*chosen, dataset.labels[self._counts])
        self._totals = np.array([np.bincount(x, minlength=len(dataset.classes)) for x in totals])

    def figures(self, label: int | None = None) -> dict[str, float | None]:
        """Return precision, recall and F1, of one class or of all objects together."""
        totals = self._totals.sum(axis=1) if label is None else self._totals[:, label]
        hits, detections, objects = totals.tolist()
        return {
            "precision": hits / detections if detections else None,
            "recall": hits / objects if objects else None,
            "F1": 2 * hits / (detections + objects) if objects else None,
        }

    def of_image(self, index: int) -> ImageOutcome:
        """Divide an image's detections and objects."""
        found, rows = self._found[index], self._matches[index]
        kept = found.scores >= (self.threshold or 0)
        own = self.dataset.objects_of(index)
        missed = np.setdiff1d(own[self._counts[own]], rows[kept])
        return ImageOutcome(found[kept & (rows >= 0)], found[kept & (rows == _NOTHING)], missed)

    def confusion(self, labels: Sequence[int]) -> np.ndarray:
        """Count (true class, detected class) pairs. The last row and column are for all else."""
        position = np.full(len(self.dataset.classes), -1)
        position[list(labels)] = np.arange(len(labels))
        table = np.zeros((len(labels) + 1,) * 2, np.int64)
        for index in range(len(self.dataset)):
            hits, false, missed = self.of_image(index)
            mistaken = self._match(false, missed, by_class=False)
            truth = np.full(len(false), -1)
            truth[mistaken >= 0] = position[self.dataset.labels[mistaken[mistaken >= 0]]]
            np.add.at(table, (position[hits.labels],) * 2, 1)
            np.add.at(table, (truth, position[false.labels]), 1)
            np.add.at(table, (position[self.dataset.labels[np.setdiff1d(missed, mistaken)]], -1), 1)
        table[-1, -1] = 0
        return table

    def _match(self, found: Detections, rows: np.ndarray, by_class: bool = True) -> np.ndarray:
        """Give each detection, best first, the free object among `rows` that it overlaps most."""
        matched = np.full(len(found), _NOTHING)
        if not (len(rows) and len(found)):
            return matched
        dataset = self.dataset
        crowd, counts = dataset.crowd[rows], self._counts[rows]
        overlaps = mask_utils.iou(
            to_xywh(found.boxes), to_xywh(dataset.boxes[rows]), crowd.tolist()
        )
        near = overlaps >= _MIN_IOU
        if by_class:
            near &= found.labels[:, None] == dataset.labels[rows]
        order, free = np.argsort(-found.scores, kind="stable"), np.ones(len(rows), bool)
        for detection in order[near.any(axis=1)[order]]:
            if (choices := near[detection] & free).any():
                best = ((overlaps[detection] + counts) * choices).argmax()  # One that counts wins.
                free[best] = crowd[best]
                matched[detection] = rows[best] if counts[best] else _IGNORED
        return matched


def _best_threshold(scores: np.ndarray, is_hit: np.ndarray, objects: int) -> float | None:
    if not is_hit.any():
        return None
    order = np.argsort(-scores, kind="stable")
    scores = scores[order]
    f1 = 2 * is_hit[order].cumsum() / (np.arange(1, len(scores) + 1) + objects)
    f1[:-1][scores[:-1] == scores[1:]] = 0  # No threshold separates equal scores.
    return float(scores[f1.argmax()])
