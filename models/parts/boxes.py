"""Box geometry and coders. Boxes are `xyxy` on the last axis, and the other axes broadcast.

torchvision's versions index with masks or take one image at a time; these never wait for a GPU.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unihead_models.parts.inputs import constant

_TINY_AREA = 1e-12
_MAX_LOG_GROWTH = math.log(1000 / 16)


def centres(boxes: Tensor) -> Tensor:
    """`(x, y)`."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sizes(boxes: Tensor) -> Tensor:
    """`(width, height)`."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    """Width times height."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def from_centres(centre: Tensor, size: Tensor) -> Tensor:
    """The boxes of these `(x, y)` centres and `(width, height)` sizes."""
    return torch.cat([centre - size / 2, centre + size / 2], -1)


def columns(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both with coordinates first, since a short last axis would defeat the CPU's vector units."""
    axes = max(first.ndim, second.ndim)
    a, b = (x[(None,) * (axes - x.ndim)] if x.ndim < axes else x for x in (first, second))
    return a.movedim(-1, 0).contiguous(), b.movedim(-1, 0).contiguous()


def _sides(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`(2, ...)` sides of each box, and of their intersection, which are negative at a gap."""
    (low, high), (other_low, other_high) = (x.chunk(2) for x in columns(first, second))
    common = torch.minimum(high, other_high).sub_(torch.maximum(low, other_low))
    return high - low, other_high - other_low, common


def _product(sides: Tensor) -> Tensor:
    return torch.mul(*sides.unbind())


def _union(a: Tensor, b: Tensor, overlap: Tensor) -> Tensor:
    return (_product(a) + _product(b)).sub_(overlap).clamp_(min=_TINY_AREA)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union."""
    a, b, common = _sides(first, second)
    overlap = _product(common.relu_())
    return overlap / _union(a, b, overlap)


def generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    """IoU, less the share of the two boxes' hull that neither covers."""
    a, b, common = _sides(first, second)
    hull = _product((a + b).sub_(common)).clamp_(min=_TINY_AREA)  # As max + min is the sum.
    overlap = _product(common.relu_())
    union = _union(a, b, overlap)
    return overlap / union - (hull - union) / hull


def clip(boxes: Tensor, extents: Tensor) -> Tensor:
    """Keeps `(B, N, 4)` boxes inside images whose `(width, height)` are `extents`."""
    return torch.minimum(boxes.clamp(min=0), extents.repeat(1, 2)[:, None].to(boxes.dtype))


def to_distances(boxes: Tensor, points: Tensor) -> Tensor:
    """From each `(x, y)` point to its box's left, top, right and bottom; negative outside."""
    return torch.cat([points - boxes[..., :2], boxes[..., 2:] - points], -1)


def from_distances(distances: Tensor, points: Tensor) -> Tensor:
    """The inverse of `to_distances`."""
    return torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)


def centerness(boxes: Tensor, points: Tensor) -> Tensor:
    """1 for a point at its box's centre, falling to 0 at the sides and beyond."""
    before, after = to_distances(boxes, points).chunk(2, -1)
    balance = (torch.minimum(before, after) / torch.maximum(before, after)).clamp(min=0)
    return (balance[..., 0] * balance[..., 1]).sqrt()


@dataclass(frozen=True)
class DeltaCoder:
    """Codes a box as its shift and log growth from an anchor, each over its deviation."""

    deviations: tuple[float, float, float, float] = (1.0, 1.0, 1.0, 1.0)

    def encode(self, boxes: Tensor, anchors: Tensor) -> Tensor:
        """Boxes to deltas."""
        size = sizes(anchors)
        shift, growth = (centres(boxes) - centres(anchors)) / size, (sizes(boxes) / size).log()
        return torch.cat([shift, growth], -1) / constant(self.deviations, boxes.device)

    def decode(self, deltas: Tensor, anchors: Tensor) -> Tensor:
        """Deltas to boxes."""
        size = sizes(anchors)
        shift, growth = (deltas * constant(self.deviations, deltas.device)).chunk(2, -1)
        growth = growth.clamp(-_MAX_LOG_GROWTH, _MAX_LOG_GROWTH)
        return from_centres(centres(anchors) + shift * size, size * growth.exp())
