"""From class logits and boxes to detections. No Python here reads a value, so it exports."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import nms

from unihead_models import boxes as box_ops

Detections = dict[str, Tensor]

SCORE_THRESHOLD = 0.05
PAIRS_PER_LEVEL = 1000
DETECTIONS_PER_IMAGE = 100


def best_pairs(logits: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best (candidate, class) pairs of `(B, N, classes)` logits: score, candidate and class."""
    _, count, classes = logits.shape
    # The best pairs all lie in the best candidates, and a maximum is far cheaper than a top-k.
    kept = torch.sym_min(count, limit)
    shortlist = logits.amax(-1).topk(kept).indices
    logits = logits.gather(1, shortlist[..., None].expand(-1, -1, classes))
    best, index = logits.flatten(1).topk(torch.sym_min(kept * classes, limit))
    return best.sigmoid(), shortlist.gather(1, index // classes), index % classes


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
        scores, index, labels = best_pairs(logits.narrow(1, start, count), PAIRS_PER_LEVEL)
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
        kept = kept[nms(apart[image, kept], scores[image, kept], nms_iou)[:DETECTIONS_PER_IMAGE]]
        detections.append(
            {
                "boxes": boxes[image, kept],
                "scores": scores[image, kept],
                "labels": labels[image, kept],
            }
        )
    return detections
