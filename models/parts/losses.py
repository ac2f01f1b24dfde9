"""Losses for each candidate, on float32 predictions. Callers weight, sum and divide them.

Nothing here indexes by a mask, which would wait for a GPU.
"""

from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional as F

from unihead_models.parts import boxes as box_ops

FOCAL_ALPHA = 0.25


def mean_over_processes(value: Tensor) -> Tensor:
    """A divisor that all processes share, so that each object weighs the same on all of them."""
    if distributed.is_available() and distributed.is_initialized():
        value = value / distributed.get_world_size()
        distributed.all_reduce(value)
    return value


def _focal_negative(logits: Tensor) -> Tensor:
    """`p² · -log(1 - p)`. The term for a positive is that of the negated logit."""
    return logits.sigmoid().square() * F.softplus(logits)


class _AllNegative(torch.autograd.Function):
    """`_focal_negative` summed over classes, keeping one tensor for backward instead of four.

    These are the largest tensors of a loss: 16 million values an image for RetinaNet on COCO.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return logits.sigmoid().square_().mul_(F.softplus(logits)).sum(-1)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (logits,) = ctx.saved_tensors
        p = logits.sigmoid()
        slope = F.softplus(logits).mul_(2)
        slope.addcmul_(slope, p, value=-1).add_(p)
        return slope.mul_(p.square_()).mul_(grad[..., None])


def _at_labels(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(-1, labels[..., None]).squeeze(-1)


def focal_gain(logits: Tensor) -> Tensor:
    """What the focal loss grows by when a logit's target turns from 0 to 1."""
    return FOCAL_ALPHA * _focal_negative(-logits) - (1 - FOCAL_ALPHA) * _focal_negative(logits)


def focal_background_loss(logits: Tensor) -> Tensor:
    """The focal loss of `(..., classes)` logits whose targets are all 0, summed over classes."""
    return (1 - FOCAL_ALPHA) * _AllNegative.apply(logits)


def focal_loss(logits: Tensor, labels: Tensor, positive: Tensor) -> Tensor:
    """Focal loss with α 0.25 and γ 2, summed over classes, with no one-hot targets."""
    return focal_background_loss(logits) + focal_gain(_at_labels(logits, labels)) * positive


def quality_focal_loss(logits: Tensor, labels: Tensor, quality: Tensor) -> Tensor:
    """`BCE(p, t) · (p - t)²` summed over classes; `t` is `quality` at the label and 0 elsewhere."""
    own = _at_labels(logits, labels)
    entropy = F.binary_cross_entropy_with_logits(own, quality, reduction="none")
    gain = entropy * (own.sigmoid() - quality).square() - _focal_negative(own)
    return _AllNegative.apply(logits) + gain


def giou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """1 less the generalised IoU."""
    return 1 - box_ops.generalized_iou(boxes, targets)


def smooth_l1_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Smooth L1 with β 0.11, summed over a box's four values."""
    return F.smooth_l1_loss(values, targets, reduction="none", beta=0.11).sum(-1)


def distribution_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy of `(..., bins)` logits with the two bins around each target, by nearness."""
    targets = targets.clamp(0, logits.shape[-1] - 1.1)
    below, log_p = targets.long(), logits.log_softmax(-1)
    return -torch.lerp(_at_labels(log_p, below), _at_labels(log_p, below + 1), targets - below)
