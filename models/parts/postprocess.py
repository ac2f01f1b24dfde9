"""From class logits and boxes to detections.

Values are read only on the CPU, to skip work that cannot change the result. So it also exports.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from unihead_models.parts import boxes as box_ops
from unihead_models.parts.anchors import is_free_to_read
from unihead_models.parts.inputs import constant

Detections = dict[str, Tensor]

DETECTIONS_PER_IMAGE = 100


@dataclass(frozen=True)
class Limits:
    """What a detector reports of each image. The defaults are COCO's."""

    max_detections: int = DETECTIONS_PER_IMAGE
    min_score: float = 0.05  # of the class alone, before any centerness
    nms_iou: float | None = None  # None: the family's own, which for a transformer is no NMS
    labels: tuple[int, ...] | None = None  # the only classes to report

    def unwanted(self, logits: Tensor) -> Tensor:
        """Which of the classes on the last axis are not among `labels`."""
        return constant(
            [self.labels is not None and n not in self.labels for n in range(logits.shape[-1])],
            logits.device,
            torch.bool,
        )

    def of_wanted_classes(self, logits: Tensor) -> Tensor:
        """Scores the other classes 0, so that they take none of the `max_detections` places."""
        if self.labels is None:
            return logits
        return logits.masked_fill(self.unwanted(logits), -math.inf)

    @property
    def pairs_per_level(self) -> int:
        """How many (candidate, class) pairs go on to NMS, whose cost is their count squared."""
        return min(max(1000, 10 * self.max_detections), 30_000)


def best_pairs(logits: Tensor, limit: int, floor: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
    """The best (candidate, class) pairs of `(B, N, classes)` logits: score, candidate and class.

    Pairs that score no more than `floor` may be left out.
    """
    classes = logits.shape[2]
    # The best pairs all lie in the best candidates, and a maximum is far cheaper than a top-k.
    _, shortlist = _top(logits.amax(-1), limit, floor)
    logits = logits.gather(1, shortlist[..., None].expand(-1, -1, classes))
    best, index = _top(logits.flatten(1), limit, floor)
    return best.sigmoid(), shortlist.gather(1, index // classes), index % classes


def _top(logits: Tensor, limit: int, floor: float) -> tuple[Tensor, Tensor]:
    count = logits.shape[1]
    if floor and is_free_to_read(logits):
        count -= int((logits.sigmoid() <= floor).sum(1).min())
    return logits.topk(torch.sym_min(count, limit))


def _suppress(boxes: Tensor, scores: Tensor, nms_iou: float, limit: int) -> Tensor:
    """The best boxes that NMS leaves. Its cost is quadratic, and the best few often suffice."""
    if is_free_to_read(scores):
        order, count = scores.argsort(descending=True, stable=True), 4 * limit
        while count < len(order):
            best = order[:count]
            kept = nms(boxes[best], scores[best], nms_iou)
            if len(kept) >= limit:
                return best[kept[:limit]]
            count *= 3
    return nms(boxes, scores, nms_iou)[:limit]


def gather_boxes(boxes: Tensor, index: Tensor) -> Tensor:
    """Each image's boxes at its `(B, N)` indices."""
    return boxes.gather(1, index[..., None].expand(-1, -1, 4))


def thin_out(found: Detections, limits: Limits) -> Detections:
    """Applies `labels` and `nms_iou` to a transformer's detections, which by default need none."""
    if limits.labels is not None:
        wanted = (found["scores"] > 0).nonzero()[:, 0]
        found = {name: values[wanted] for name, values in found.items()}
    if limits.nms_iou is not None:
        boxes = found["boxes"]
        apart = boxes + (found["labels"] * (F.pad(boxes.flatten(), (0, 1)).max() + 1))[:, None]
        kept = nms(apart, found["scores"], limits.nms_iou)
        found = {name: values[kept] for name, values in found.items()}
    return found


def dense_detections(
    logits: Tensor,
    boxes: Tensor,
    centerness: Tensor | None,
    per_level: Sequence[int],
    extents: Tensor,
    nms_iou: float,
    limits: Limits = Limits(),
) -> list[Detections]:
    """Keeps each level's best pairs, clips them, and suppresses overlaps class by class.

    Args:
        logits: `(B, A, classes)`.
        boxes: `(B, A, 4)`.
        centerness: `(B, A)` logits, which weight the scores after the cut and before NMS.
        per_level: The number of candidates on each level.
        extents: `(B, 2)` width and height of each image.
        nms_iou: The overlap above which the weaker box goes.
        limits: How many detections to keep, and how weak they may be.
    """
    levels, start = [], 0
    for count in per_level:
        level = logits.narrow(1, start, count)
        scores, index, labels = best_pairs(level, limits.pairs_per_level, limits.min_score)
        levels.append((scores, index + start, labels))
        start += count
    scores, index, labels = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
    confident = scores > limits.min_score
    if centerness is not None:
        scores = scores * centerness.gather(1, index).sigmoid()
    boxes = box_ops.clip(gather_boxes(boxes, index), extents)
    # Moving each class to a region of its own lets one NMS serve them all.
    apart = boxes + (labels * (extents[:, :1] + 1))[..., None]

    detections = []
    for image in range(len(boxes)):
        kept = confident[image].nonzero()[:, 0]
        best = _suppress(apart[image, kept], scores[image, kept], nms_iou, limits.max_detections)
        kept = kept[best]
        detections.append(
            {
                "boxes": boxes[image, kept],
                "scores": scores[image, kept],
                "labels": labels[image, kept],
            }
        )
    return detections
