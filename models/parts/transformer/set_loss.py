"""DETR's loss: match predictions to objects one to one, then score the pairs."""

from functools import reduce

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from unihead_models.parts.boxes import centres, columns, from_centres, sizes
from unihead_models.parts.inputs import Objects
from unihead_models.parts.losses import focal_background_loss, focal_gain, giou_loss

WEIGHTS = {"loss_ce": 2.0, "loss_bbox": 5.0, "loss_giou": 2.0}


def _pair_losses(gain: Tensor, boxes: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """What pairing a prediction with an object adds to each loss. Their sum is the matching cost.

    `gain` is the object's class's `focal_gain`, `boxes` are `(centre, size)`, and `targets` `xyxy`.
    """
    centred = torch.cat([centres(targets), sizes(targets)], -1)
    x, y, w, h = ((a - b).abs() for a, b in zip(columns(boxes), columns(centred), strict=True))
    losses = {
        "loss_ce": gain,
        "loss_bbox": x + y + w + h,
        "loss_giou": giou_loss(from_centres(*boxes.chunk(2, -1)), targets),
    }
    return {name: WEIGHTS[name] * loss for name, loss in losses.items()}


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, objects: Objects) -> Tensor:
    """`(outputs, B, G)`: each object's query by the Hungarian method, or -1 if it has none."""
    outputs, images, queries, classes = logits.shape
    # The focal term is computed for each class, or for each object, whichever are fewer.
    by_class = classes < objects.labels.shape[1]
    table = focal_gain(logits).transpose(2, 3).contiguous() if by_class else logits.transpose(2, 3)
    each_image = torch.arange(images, device=logits.device)[:, None]
    costs = []
    for chunk in objects.chunks(outputs * queries):
        own = table[:, each_image, objects.labels[:, chunk]]
        gain = own if by_class else focal_gain(own)
        pairs = _pair_losses(gain, boxes[:, :, None], objects.boxes[:, chunk, None])
        # SciPy refuses NaN. A diverged model must get as far as its NaN loss.
        costs.append(reduce(torch.add, pairs.values()).nan_to_num_(0, 0, 0).cpu())
    cost = torch.cat(costs, 2).numpy()
    matched = np.full(cost.shape[:3], -1)
    for output, image in np.ndindex(outputs, images):
        rows, chosen = linear_sum_assignment(cost[output, image, : objects.counts[image]])
        matched[output, image, rows] = chosen
    return torch.from_numpy(matched).to(logits.device, non_blocking=True)


def set_losses(logits: Tensor, boxes: Tensor, objects: Objects) -> dict[str, Tensor]:
    """The weighted losses of several outputs, summed over the batch: each is `(outputs,)`.

    Args:
        logits: `(outputs, B, queries, classes)`.
        boxes: `(outputs, B, queries, 4)`, as `(centre, size)` over the image's size.
        objects: With `xyxy` boxes over the image's size.
    """
    matched = match(logits, boxes, objects)
    query = matched.clamp(min=0)
    own = logits.flatten(2).gather(2, query * logits.shape[-1] + objects.labels)
    boxes = boxes.take_along_dim(query[..., None], 2)
    pairs = _pair_losses(focal_gain(own), boxes, objects.boxes)
    losses = {name: (loss * (matched >= 0)).sum((1, 2)) for name, loss in pairs.items()}
    losses["loss_ce"] += WEIGHTS["loss_ce"] * focal_background_loss(logits).sum((1, 2))
    return losses
