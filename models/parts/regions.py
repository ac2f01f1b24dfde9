"""Steps of torchvision's R-CNNs, in forms whose memory does not grow with objects times pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.models.detection.roi_heads import paste_masks_in_image, project_masks_on_boxes

from unihead_models.parts.boxes import iou
from unihead_models.parts.inputs import chunks


class ChunkedMatcher(Matcher):
    """Gives the RPN's own matches, without its table of every object against every anchor.

    It takes the objects and the anchors themselves, so `uncompared` replaces the RPN's similarity.
    """

    @staticmethod
    def uncompared(objects: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Passes both on."""
        return objects, anchors

    def __call__(self, pair: tuple[Tensor, Tensor]) -> Tensor:
        objects, anchors = pair
        best_iou = anchors.new_zeros(len(anchors))
        best = torch.zeros_like(best_iou, dtype=torch.int64)
        is_an_objects_best = torch.zeros_like(best_iou, dtype=torch.bool)
        for chunk in chunks(len(objects), len(anchors), anchors.device):
            overlap = iou(objects[chunk, None], anchors)
            chunk_iou, chunk_best = overlap.max(0)
            best = torch.where(chunk_iou > best_iou, chunk_best + chunk.start, best)
            best_iou = torch.maximum(best_iou, chunk_iou)
            is_an_objects_best |= (overlap == overlap.amax(1, keepdim=True)).any(0)
        unmatched = torch.where(
            best_iou < self.low_threshold, self.BELOW_LOW_THRESHOLD, self.BETWEEN_THRESHOLDS
        )
        return best.where(is_an_objects_best | (best_iou >= self.high_threshold), unmatched)


def mask_targets(masks: Tensor, regions: Tensor, owners: Tensor, side: int) -> Tensor:
    """`(R, side, side)`: each region's view of its object's mask. Few are floats at any time."""
    views = [regions.new_zeros(0, side, side)]
    owners = owners.to(masks.device)
    for chunk in chunks(len(regions), masks.shape[1:].numel(), regions.device):
        own = masks[owners[chunk]].to(regions.device, non_blocking=masks.is_cpu).bool()
        rows = torch.arange(len(own), device=regions.device)
        views.append(project_masks_on_boxes(own, regions[chunk], rows, side))
    return torch.cat(views)


@dataclass(frozen=True)
class LazyMasks:
    """Stands for `(N, 1, H, W)` masks, and pastes each into the image when it is asked for."""

    small: Tensor  # (N, 1, side, side), each over its own box
    boxes: Tensor
    size: tuple[int, int]  # height, width

    def __getitem__(self, row: int) -> Tensor:
        return paste_masks_in_image(self.small[row, None], self.boxes[row, None], self.size)[0]

    def all(self) -> Tensor:
        """Every mask, pasted."""
        masks = self.small.new_empty(len(self.boxes), 1, *self.size)
        for row in range(len(masks)):
            masks[row] = self[row]
        return masks
