"""From class logits and boxes to detections.

Values are read only on the CPU, to skip work that cannot change the result. So it also exports.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import nms

from unihead_models import boxes as box_ops
from unihead_models.anchors import is_free_to_read

Detections = dict[str, Tensor]

SCORE_THRESHOLD = 0.05
PAIRS_PER_LEVEL = 1000
DETECTIONS_PER_IMAGE = 100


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


def _suppress(boxes: Tensor, scores: Tensor, nms_iou: float) -> Tensor:
    """The best boxes that NMS leaves. Its cost is quadratic, and the best few often suffice."""
    if is_free_to_read(scores):
        order, count = scores.argsort(descending=True, stable=True), 4 * DETECTIONS_PER_IMAGE
        while count < len(order):
            best = order[:count]
            kept = nms(boxes[best], scores[best], nms_iou)
            if len(kept) >= DETECTIONS_PER_IMAGE:
                return best[kept[:DETECTIONS_PER_IMAGE]]
            count *= 3
    return nms(boxes, scores, nms_iou)[:DETECTIONS_PER_IMAGE]


def gather_boxes(boxes: Tensor, index: Tensor) -> Tensor:
    """Each image's boxes at its `(B, N)` indices."""
    return boxes.gather(1, index[..., None].expand(-1, -1, 4))


def dense_detections(
    logits: Tensor,
    boxes: Tensor,
    centerness: Tensor | None,
    per_level: Sequence[int],
    extents: Tensor,
    nms_iou: float,
) -> list[Detections]:
    """Keeps each level's best pairs, clips them, and suppresses overlaps class by class.

    Args:
        logits: `(B, A, classes)`.
        boxes: `(B, A, 4)`.
        centerness: `(B, A)` logits, which weight the scores after the cut and before NMS.
        per_level: The number of candidates on each level.
        extents: `(B, 2)` width and height of each image.
        nms_iou: The overlap above which the weaker box goes.
    """
    levels, start = [], 0
    for count in per_level:
        level = logits.narrow(1, start, count)
        scores, index, labels = best_pairs(level, PAIRS_PER_LEVEL, SCORE_THRESHOLD)
        levels.append((scores, index + start, labels))
        start += count
    scores, index, labels = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
    confident = scores > SCORE_THRESHOLD
    if centerness is not None:
        scores = scores * centerness.gather(1, index).sigmoid()
    boxes = box_ops.clip(gather_boxes(boxes, index), extents)
    # Moving each class to a region of its own lets one NMS serve them all.
    apart = boxes + (labels * (extents[:, :1] + 1))[..., None]

    detections = []
    for image in range(len(boxes)):
        kept = confident[image].nonzero()[:, 0]
        kept = kept[_suppress(apart[image, kept], scores[image, kept], nms_iou)]
        detections.append(
            {
                "boxes": boxes[image, kept],
                "scores": scores[image, kept],
                "labels": labels[image, kept],
            }
        )
    return detections
