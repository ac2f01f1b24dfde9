"""Random objects for an image to hold."""

import torch
from torch import Tensor

from benchmarks.harness.inputs import Shape

CLASSES = 80
OBJECTS_PER_IMAGE = 7  # COCO's mean.


def random_target(
    shape: Shape, count: int, device: torch.device, with_masks: bool = False
) -> dict[str, Tensor]:
    """Boxes inside the image, whose sides run from a twentieth of it to most of it."""
    extent = torch.tensor(shape[::-1])
    sizes = extent * 0.6 * 8 ** -torch.rand(count, 1) * 1.5 ** (2 * torch.rand(count, 2) - 1)
    corners = torch.rand(count, 2) * (extent - sizes)
    boxes = torch.cat([corners, corners + sizes], dim=1)
    target = {"boxes": boxes, "labels": torch.randint(CLASSES, (count,))}
    if with_masks:
        target["masks"] = torch.zeros(count, *shape, dtype=torch.uint8)
        for mask, (x0, y0, x1, y1) in zip(target["masks"], boxes.long().tolist(), strict=True):
            mask[y0:y1, x0:x1] = 1
    return {name: tensor.to(device) for name, tensor in target.items()}
