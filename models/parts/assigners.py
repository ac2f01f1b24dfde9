"""Assigners say which object each candidate must learn.

Each works on a whole batch with shapes that the host already knows, so none waits for a GPU. Memory
does not grow with objects times candidates: most look only at a window of cells around each object,
and those that need every pair take the objects in chunks.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from unihead_models.parts import boxes as box_ops
from unihead_models.parts.anchors import STRIDES, Grid, is_free_to_read
from unihead_models.parts.inputs import Objects, constant

_FCOS_RANGES = ((0, 64), (64, 128), (128, 256), (256, 512), (512, math.inf))


@dataclass(frozen=True)
class Positives:
    """The candidates that the box losses run on, and their objects' boxes.

    On the CPU these are the `N` positives, one in hundreds. Listing them would wait for a GPU, so
    there they are all `(B, A)` candidates, and those outside `mask` have some harmless box.
    """

    images: Tensor | slice
    candidates: Tensor | slice
    boxes: Tensor
    mask: Tensor

    def of(self, dense: Tensor) -> Tensor:
        """Their rows of a `(B, A, ...)` tensor."""
        return dense[self.images, self.candidates]


@dataclass(frozen=True)
class Assignment:
    """Each of `(B, A)` candidates' object. Where not `positive`, that is the image's first."""

    objects: Objects
    owners: Tensor  # indices along the objects' `G` axis
    labels: Tensor
    positive: Tensor
    scored: Tensor  # positive or negative: false where the class loss ignores the candidate

    @classmethod
    def from_owners(cls, owner: Tensor, objects: Objects, scored: Tensor) -> "Assignment":
        """From each candidate's index along the objects' `G` axis, or -1 for none."""
        index = owner.clamp(min=0)
        return cls(objects, index, objects.labels.gather(1, index), owner >= 0, scored)

    def positives(self) -> Positives:
        """What the box losses run on."""
        if not is_free_to_read(self.positive):
            boxes = self.objects.boxes.take_along_dim(self.owners[..., None], 1)
            return Positives(slice(None), slice(None), boxes, self.positive)
        images, candidates = where = self.positive.nonzero(as_tuple=True)
        boxes = self.objects.boxes[images, self.owners[where]]
        return Positives(images, candidates, boxes, self.positive[where])

    def count(self) -> Tensor:
        """The number of positives, with at least one for each image."""
        return self.positive.sum(1).clamp(min=1).sum().float()


@torch.no_grad()
def assign_max_iou(candidates: Tensor, valid: Tensor, objects: Objects) -> Assignment:
    """Positive from IoU 0.5, and negative below 0.4. An object also takes all its best candidates.

    `candidates` is `(A, 4)` or `(B, A, 4)`, and `valid` is `(B, A)`.
    """
    best_iou = torch.zeros_like(valid, dtype=torch.float32)
    best = torch.zeros_like(valid, dtype=torch.int64)
    taken = torch.zeros_like(best_iou)  # By which object, counting from 1.
    numbers = torch.arange(1.0, objects.labels.shape[1] + 1, device=valid.device)
    for chunk in objects.chunks(valid.shape[1]):
        iou = box_ops.iou(objects.boxes[:, chunk, None], candidates.unsqueeze(-3))
        iou.mul_(objects.present[:, chunk, None].float()).mul_(valid[:, None].float())
        chunk_iou, chunk_best = iou.max(1)
        best = torch.where(chunk_iou > best_iou, chunk_best + chunk.start, best)
        best_iou = torch.maximum(best_iou, chunk_iou)
        # An object that touches no candidate takes none, though all of them tie at zero.
        top = iou.amax(2, keepdim=True)
        ties = iou.eq_(top.where(top > 0, -1))  # As floats, which a CPU handles fastest.
        taken = torch.maximum(taken, ties.mul_(numbers[chunk, None]).amax(1))
    owner = torch.where(taken > 0, taken.long() - 1, best.where(best_iou >= 0.5, -1))
    return Assignment.from_owners(owner, objects, valid & ((owner >= 0) | (best_iou < 0.4)))


@torch.no_grad()
def assign_atss(anchors: Tensor, grid: Grid, objects: Objects, nearest: int = 9) -> Assignment:
    """Adaptive training sample selection, for one anchor to a cell.

    Of each level's `nearest` anchors, an object takes those whose IoU is a deviation above their
    mean, and whose centre is inside it. The highest IoU settles a dispute.
    """
    centres, boxes = box_ops.centres(objects.boxes), objects.boxes[:, :, None]
    cells, real = grid.around(centres, nearest)
    distance = (grid.points[cells] - centres[:, :, None, None]).square().sum(-1)
    chosen = distance.where(real, math.inf).topk(nearest, largest=False).indices
    cells, real = (x.gather(-1, chosen).flatten(2) for x in (cells, real))

    iou = box_ops.iou(boxes, anchors[cells])
    count = real.sum(-1, keepdim=True)
    mean = (iou * real).sum(-1, keepdim=True) / count
    deviation = (((iou - mean) * real).square().sum(-1, keepdim=True) / (count - 1)).sqrt()
    inside = box_ops.to_distances(boxes, grid.points[cells]).amin(-1) > 0.01
    claims = real & inside & (iou >= mean + deviation)
    return _settle(cells, claims, iou, objects, grid.valid())


@torch.no_grad()
def assign_fcos(grid: Grid, objects: Objects) -> Assignment:
    """A point is positive within 1.5 strides of a box's centre, on the level that fits the box.

    The smallest box settles a dispute.
    """
    centres = box_ops.centres(objects.boxes)
    cells, real = grid.around(centres, 5, only_valid=False)
    points = grid.points[cells]
    nearest, farthest = box_ops.to_distances(objects.boxes[:, :, None, None], points).aminmax(
        dim=-1
    )
    central = ((points - centres[:, :, None, None]).abs() < 1.5 * grid.strides[cells]).all(-1)
    low, high = constant(_FCOS_RANGES, grid.device).split(1, -1)
    claims = (real & central & (nearest > 0) & (farthest >= low) & (farthest <= high)).flatten(2)
    priority = -box_ops.area(objects.boxes)[..., None]
    everywhere = real.new_ones(len(centres), len(grid.points))
    return _settle(cells.flatten(2), claims, priority, objects, everywhere)


@torch.no_grad()
def assign_nearest_cell(grid: Grid, objects: Objects) -> Assignment:
    """An object takes the one cell nearest its centre, on the level where it spans 4 to 8 cells.

    Distance is measured in the object's own width and height, and settles a dispute.
    """
    centres, sizes = box_ops.centres(objects.boxes), box_ops.sizes(objects.boxes)
    level = (sizes.prod(-1).sqrt() / (4 * STRIDES[0])).log2().floor().clamp(0, len(STRIDES) - 1)
    level = level.long()[..., None, None]
    cells, real = (x.take_along_dim(level, 2).squeeze(2) for x in grid.around(centres, 3))
    distance = ((grid.points[cells] - centres[:, :, None]) / sizes[:, :, None]).norm(dim=-1)
    distance, chosen = distance.where(real, math.inf).min(-1, keepdim=True)
    cells, claims = cells.gather(-1, chosen), real.gather(-1, chosen)
    return _settle(cells, claims, -distance, objects, grid.valid())


def _settle(
    cells: Tensor, claims: Tensor, priority: Tensor, objects: Objects, scored: Tensor
) -> Assignment:
    """Gives each cell to its `(B, G, K)` claim of highest priority, or the first such object."""
    claims = claims & objects.present[..., None]
    numbers = torch.arange(claims.shape[1], device=cells.device)[:, None].expand_as(claims)
    nobody = claims.shape[1]
    cells, priority = cells.flatten(1), priority.where(claims, -math.inf).flatten(1)
    highest = priority.new_full(scored.shape, -math.inf).scatter_reduce_(1, cells, priority, "amax")
    wins = claims.flatten(1) & (priority == highest.gather(1, cells))
    winners = numbers.flatten(1).where(wins, nobody)
    owner = cells.new_full(scored.shape, nobody).scatter_reduce_(1, cells, winners, "amin")
    return Assignment.from_owners(owner.where(owner < nobody, -1), objects, scored)
