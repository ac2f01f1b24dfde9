"""DETR's loss: match predictions to objects one to one, then score the pairs."""

from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from unihead_models.parts.boxes import centres, columns, from_centres, sizes
from unihead_models.parts.inputs import Objects
from unihead_models.parts.losses import focal_background_loss, focal_gain, giou_loss

WEIGHTS = {"loss_ce": 2.0, "loss_bbox": 5.0, "loss_giou": 2.0}
# Among fewer queries, the host is done sooner with the whole table of costs.
_SHORTLIST_FROM_QUERIES = 2000


def _pair_losses(gain: Tensor, boxes: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """What pairing a prediction with an object adds to each loss. Their sum is the matching cost.

    `gain` is the object's class's `focal_gain`, `boxes` are `(centre, size)`, and `targets` `xyxy`.
    """
    centred = torch.cat([centres(targets), sizes(targets)], -1)
    losses = {
        "loss_ce": gain,
        "loss_bbox": torch.sub(*columns(boxes, centred)).abs().sum(0),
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
    # Some optimal matching gives each of G objects one of its own G cheapest queries, since the
    # others take at most G - 1 of those. So only they need to leave the GPU.
    depth = objects.labels.shape[1]
    is_shortlisted = not logits.is_cpu and queries >= max(_SHORTLIST_FROM_QUERIES, 4 * depth)
    costs = []
    for chunk in objects.chunks(outputs * queries):
        own = table[:, each_image, objects.labels[:, chunk]]
        gain = own if by_class else focal_gain(own)
        pairs = _pair_losses(gain, boxes[:, :, None], objects.boxes[:, chunk, None])
        # SciPy refuses NaN. A diverged model must get as far as its NaN loss.
        cost = reduce(torch.add, pairs.values()).nan_to_num_(0, 0, 0)
        costs.append((cheapest(cost, depth) if is_shortlisted else cost).cpu())
    tables = torch.cat(costs, 2).numpy()
    solve = assign_shortlists if is_shortlisted else linear_sum_assignment
    matched = np.full(tables.shape[:3], -1)
    for output, image in np.ndindex(outputs, images):
        rows, chosen = solve(tables[output, image, : objects.counts[image]])
        matched[output, image, rows] = chosen
    return torch.from_numpy(matched).to(logits.device, non_blocking=True)


def cheapest(cost: Tensor, depth: int) -> Tensor:
    """`(..., depth, 2)`: the least costs of each row, each beside its column, for one transfer."""
    least, where = cost.topk(depth, largest=False, sorted=False)
    return torch.stack([least, where.to(least.dtype)], -1)


def assign_shortlists(shortlists: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`linear_sum_assignment`, from the `cheapest` of its table."""
    count, depth, _ = shortlists.shape
    listed, places = np.unique(shortlists[..., 1], return_inverse=True)
    # Dearer than any listed pair, so a row would always do better on its own list.
    table = np.full((count, len(listed)), 2.0 * float(shortlists[..., 0].max(initial=0)) + 1)
    table[np.arange(count)[:, None], places.reshape(count, depth)] = shortlists[..., 0]
    rows, chosen = linear_sum_assignment(table)
    return rows, listed[chosen].astype(np.int64)


def set_losses(
    logits: Tensor, boxes: Tensor, objects: Objects, proposals: tuple[Tensor, Tensor] | None = None
) -> dict[str, Tensor]:
    """The weighted losses of several outputs, summed over the batch: each is `(outputs,)`.

    Args:
        logits: `(outputs, B, queries, classes)`.
        boxes: `(outputs, B, queries, 4)`, as `(centre, size)` over the image's size.
        objects: With `xyxy` boxes over the image's size.
        proposals: The logits and boxes of further outputs, to which every object is of class 0.
    """
    groups = [(logits, boxes, objects)]
    if proposals is not None:
        groups.append((*proposals, replace(objects, labels=torch.zeros_like(objects.labels))))
    parts = zip(*(_matched(*group) for group in groups), strict=True)
    own, boxes, is_matched, background = map(torch.cat, parts)
    pairs = _pair_losses(focal_gain(own), boxes, objects.boxes)
    losses = {name: (loss * is_matched).sum((1, 2)) for name, loss in pairs.items()}
    losses["loss_ce"] += WEIGHTS["loss_ce"] * background
    return losses


def _matched(logits: Tensor, boxes: Tensor, objects: Objects) -> tuple[Tensor, ...]:
    """Each object's logit and box, whether it has them, and each output's background loss."""
    matched = match(logits, boxes, objects)
    query = matched.clamp(min=0)
    own = logits.flatten(2).gather(2, query * logits.shape[-1] + objects.labels)
    boxes = boxes.gather(2, query[..., None].expand(-1, -1, -1, 4))
    return own, boxes, matched >= 0, focal_background_loss(logits).sum((1, 2))
