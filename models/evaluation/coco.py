"""COCO's average precision, through faster-coco-eval, which gives pycocotools' figures from C++.

It is given fresh ids that count from 1. Both libraries take an annotation id of 0 for "unmatched",
and keep only one annotation of each id, so a file's own ids could silently lower the score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from pycocotools import mask as mask_utils

from unihead_models.data.dataset import DetectionDataset
from unihead_models.inference import Detections

Kind = Literal["bbox", "segm"]

_IOU_50, _IOU_75 = 0, 5  # Positions among the ten thresholds, 0.5 to 0.95.
_SIZES = "sml"


@dataclass(frozen=True)
class CocoScores:
    """COCO's tables, in which -1 marks a class and size with no objects."""

    precision: np.ndarray  # (IoU, recall, class, size, detection limit)
    recall: np.ndarray  # (IoU, class, size, detection limit)

    def curves(self) -> np.ndarray:
        """Return precision by (IoU, recall, class), for all sizes and 100 detections."""
        return self.precision[..., 0, -1]

    def average_precisions(self, label: int | slice = slice(None)) -> dict[str, float | None]:
        """Return AP, AP50 and AP75 for one class or for all."""
        curves = self.curves()[..., label]
        return {"AP": _mean(curves), "AP50": _mean(curves[_IOU_50]), "AP75": _mean(curves[_IOU_75])}

    def summary(self) -> dict[str, float | None]:
        """Return COCO's twelve figures. One is None if no object is of its size."""
        figures = self.average_precisions()
        for position, size in enumerate(_SIZES, start=1):
            figures[f"AP{size}"] = _mean(self.precision[..., position, -1])
        for position, limit in enumerate((1, 10, 100)):
            figures[f"AR{limit}"] = _mean(self.recall[..., 0, position])
        for position, size in enumerate(_SIZES, start=1):
            figures[f"AR{size}"] = _mean(self.recall[..., position, -1])
        return figures


def score_coco(
    dataset: DetectionDataset, found: Sequence[Detections], kind: Kind, by_size: bool = True
) -> CocoScores:
    """Score each image's detections. Without `by_size` it does a quarter of the work."""
    truth = _index(dataset, _objects(dataset, kind))
    evaluator = COCOeval_faster(truth, _index(dataset, _detections(found, kind)), kind)
    if not by_size:
        evaluator.params.areaRng = evaluator.params.areaRng[:1]
        evaluator.params.maxDets = evaluator.params.maxDets[-1:]
    evaluator.evaluate()
    evaluator.accumulate()
    return CocoScores(evaluator.eval["precision"], evaluator.eval["recall"])


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Turn two corners into COCO's corner and size."""
    return np.concatenate([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], axis=1)


def _mean(values: np.ndarray) -> float | None:
    defined = values[values >= 0]
    return float(defined.mean()) if defined.size else None


def _index(dataset: DetectionDataset, annotations: list[dict[str, Any]]) -> COCO:
    for number, annotation in enumerate(annotations, start=1):
        annotation["id"] = number
    sizes = enumerate(dataset.sizes.tolist(), start=1)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": n, "width": width, "height": height} for n, (width, height) in sizes],
        "categories": [{"id": label + 1} for label in range(len(dataset.classes))],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _objects(dataset: DetectionDataset, kind: Kind) -> list[dict[str, Any]]:
    boxes = to_xywh(dataset.boxes).tolist()
    return [
        {
            "image_id": index + 1,
            "category_id": int(dataset.labels[row]) + 1,
            "bbox": boxes[row],
            "iscrowd": int(dataset.crowd[row]),
            "area": _area(dataset, row, boxes[row]),
            "segmentation": dataset.mask(row) if kind == "segm" else None,
        }
        for index in range(len(dataset))
        for row in dataset.objects_of(index)
    ]


def _area(dataset: DetectionDataset, row: int, bbox: list[float]) -> float:
    if dataset.difficult[row]:
        return -1  # Outside every size range, so neither finding nor missing it counts.
    if not math.isnan(dataset.areas[row]):
        return float(dataset.areas[row])
    return float(mask_utils.area(dataset.mask(row))) if dataset.has_masks else bbox[2] * bbox[3]


def _detections(found: Sequence[Detections], kind: Kind) -> list[dict[str, Any]]:
    annotations = []
    for image_id, image in enumerate(found, start=1):
        for row, bbox in enumerate(to_xywh(image.boxes).tolist()):
            mask = image.masks[row] if kind == "segm" and image.masks else None
            annotations.append(
                {
                    "image_id": image_id,
                    "category_id": int(image.labels[row]) + 1,
                    "score": float(image.scores[row]),
                    "bbox": bbox,
                    "area": float(mask_utils.area(mask)) if mask else bbox[2] * bbox[3],
                    "segmentation": mask,
                }
            )
    return annotations
