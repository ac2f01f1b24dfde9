"""COCO's average precision, through faster-coco-eval, which gives pycocotools' figures from C++.

It is given fresh ids that count from 1. Both libraries take an annotation id of 0 for "unmatched",
and keep only one annotation of each id, so a file's own ids could silently lower the score.

It keeps a table of every image against every class, so it is given one class at a time, with only
the images in which that class occurs or was detected.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from pycocotools import mask as mask_utils

from unihead_models.data.dataset import DetectionDataset
from unihead_models.data.records import id_key
from unihead_models.deploy.crowding import COCO_LIMIT
from unihead_models.deploy.detections import Detections

Kind = Literal["bbox", "segm"]
Annotation = dict[str, Any]

_IOUS, _RECALLS = 10, 101
_IOU_50, _IOU_75 = 0, 5  # Positions among the ten thresholds, 0.5 to 0.95.
_SIZES = "sml"
_COCO_LIMITS = (1, 10, COCO_LIMIT)


@dataclass(frozen=True)
class CocoScores:
    """COCO's tables, in which -1 marks a class and size with no objects."""

    precision: np.ndarray  # (IoU, recall, class, size, detection limit)
    recall: np.ndarray  # (IoU, class, size, detection limit)
    limits: Sequence[int]  # on an image's detections of one class, in rising order

    def curves(self) -> np.ndarray:
        """Return precision by (IoU, recall, class), for all sizes and the highest limit."""
        return self.precision[..., 0, -1]

    def average_precisions(self, label: int | slice = slice(None)) -> dict[str, float | None]:
        """Return AP, AP50 and AP75 for one class or for all."""
        curves = self.curves()[..., label]
        return {"AP": _mean(curves), "AP50": _mean(curves[_IOU_50]), "AP75": _mean(curves[_IOU_75])}

    def summary(self) -> dict[str, float | None]:
        """Return COCO's twelve figures, and the recall at any other limit.

        A figure is None if no object is of its size.
        """
        figures = self.average_precisions()
        for position, size in enumerate(_SIZES, start=1):
            figures[f"AP{size}"] = _mean(self.precision[..., position, -1])
        for limit in sorted({*_COCO_LIMITS, *self.limits}):
            position = self.limits.index(min(limit, self.limits[-1]))
            figures[f"AR{limit}"] = _mean(self.recall[..., 0, position])
        for position, size in enumerate(_SIZES, start=1):
            figures[f"AR{size}"] = _mean(self.recall[..., position, -1])
        return figures


def score_coco(
    dataset: DetectionDataset,
    found: Sequence[Detections],
    kind: Kind,
    by_size: bool = True,
    limit: int = COCO_LIMIT,
    labels: Collection[int] | None = None,
) -> CocoScores:
    """Score each image's best `limit` detections of each class, or of each of `labels`.

    Without `by_size` it does a quarter of the work.
    """
    limits = sorted({min(n, limit) for n in _COCO_LIMITS} | {limit}) if by_size else [limit]
    shape = len(dataset.classes), 1 + len(_SIZES) * by_size, len(limits)
    precision, recall = np.full((_IOUS, _RECALLS, *shape), -1.0), np.full((_IOUS, *shape), -1.0)
    numbers = _numbers_by_id(dataset)
    objects = _by_class([dataset.labels[dataset.objects_of(i)] for i in range(len(dataset))])
    detections = _by_class([image.labels for image in found])
    for label, places in objects.items():
        if labels is not None and label not in labels:
            continue
        truth = [_object(dataset, index, n, kind) for index, n in places.tolist()]
        places = detections.get(label, places[:0])
        results = [_detection(found[index], index, n, kind) for index, n in places.tolist()]
        evaluator = COCOeval_faster(*_indices(dataset, numbers, truth, results), kind)
        evaluator.params.areaRng = evaluator.params.areaRng[: shape[1]]
        evaluator.params.maxDets = limits
        evaluator.evaluate()
        evaluator.accumulate()
        precision[:, :, label] = evaluator.eval["precision"][:, :, 0]
        recall[:, label] = evaluator.eval["recall"][:, 0]
    return CocoScores(precision, recall, limits)


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Turn two corners into COCO's corner and size."""
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def _mean(values: np.ndarray) -> float | None:
    defined = values[values >= 0]
    return float(defined.mean()) if defined.size else None


def _numbers_by_id(dataset: DetectionDataset) -> list[int]:
    """Number the images in the order of their ids, by which pycocotools ranks tied scores."""

    def key(index: int) -> tuple[bool, int, str]:
        text = id_key(dataset.ids[index])
        return not text.isdecimal(), len(text) if text.isdecimal() else 0, text

    return (np.argsort(sorted(range(len(dataset)), key=key)) + 1).tolist()


def _by_class(labels: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """From each image's labels, list each class's (image, position in the image) pairs."""
    counts = np.array([len(own) for own in labels])
    images = np.repeat(np.arange(len(labels)), counts)
    places = np.stack([images, np.arange(len(images)) - (counts.cumsum() - counts)[images]], axis=1)
    flat = np.concatenate(labels)
    order = np.argsort(flat, kind="stable")
    present, starts = np.unique(flat[order], return_index=True)
    return dict(zip(present.tolist(), np.split(places[order], starts)[1:], strict=True))


def _indices(
    dataset: DetectionDataset, numbers: Sequence[int], *lists: list[Annotation]
) -> list[COCO]:
    images = []
    for index in {annotation["index"] for annotations in lists for annotation in annotations}:
        width, height = dataset.size(index)
        images.append({"id": numbers[index], "width": width, "height": height})
    indices = []
    for annotations in lists:
        for number, annotation in enumerate(annotations, start=1):
            annotation.update(id=number, image_id=numbers[annotation.pop("index")], category_id=1)
        indices.append(coco := COCO())
        coco.dataset = {"images": images, "categories": [{"id": 1}], "annotations": annotations}
        coco.createIndex()
    return indices


def _object(dataset: DetectionDataset, index: int, position: int, kind: Kind) -> Annotation:
    row = dataset.objects_of(index)[position]
    bbox = _bbox(dataset.boxes[row])
    return {
        "index": index,
        "bbox": bbox,
        "iscrowd": int(dataset.crowd[row]),
        "area": _area(dataset, row, bbox),
        "segmentation": dataset.mask(row) if kind == "segm" else None,
    }


def _bbox(box: np.ndarray) -> list[float]:
    left, top, right, bottom = box.tolist()
    return [left, top, right - left, bottom - top]


def _area(dataset: DetectionDataset, row: int, bbox: list[float]) -> float:
    if dataset.difficult[row]:
        return -1  # Outside every size range, so neither finding nor missing it counts.
    if not math.isnan(dataset.areas[row]):
        return float(dataset.areas[row])
    return float(mask_utils.area(dataset.mask(row))) if dataset.has_masks else bbox[2] * bbox[3]


def _detection(image: Detections, index: int, row: int, kind: Kind) -> Annotation:
    bbox = _bbox(image.boxes[row])
    # As pycocotools reads a results file: by its box, also when masks are scored, if it has one.
    area = bbox[2] * bbox[3]
    if image.masks and image.boxes_are_from_masks:
        area = float(mask_utils.area(image.masks[row]))
    return {
        "index": index,
        "score": float(image.scores[row]),
        "bbox": bbox,
        "area": area,
        "segmentation": image.masks[row] if kind == "segm" and image.masks else None,
    }
