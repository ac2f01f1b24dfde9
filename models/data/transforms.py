"""Resizing, and the random changes that training makes to an image and its objects."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Literal

from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode, functional

from unihead_models.data.dataset import Target
from unihead_models.data.records import Size

TargetAt = Callable[[Size], Target]
Scaling = Literal["fixed", "multiscale", "crop"]

_MIN_BOX_SIDE = 1e-2  # Pixels. Rounding could turn a thinner box inside out.


def fitted_size(image: Tensor, short: int, long: int | None) -> Size:
    """Scale an image's short side to `short`, or by less if its long side would pass `long`."""
    sides = _size(image)
    scale = short / min(sides)
    if long is not None:
        scale = min(scale, long / max(sides))
    width, height = (max(1, round(side * scale)) for side in sides)
    return width, height


def resize_image(image: Tensor, short: int, long: int | None) -> Tensor:
    """Resize an image to its `fitted_size`."""
    return functional.resize(image, list(fitted_size(image, short, long)[::-1]))


@dataclass(frozen=True)
class Augmentation:
    """The papers' flip and resize. Sizes below are for a short side of 800, and scale with it.

    - "fixed" resizes to `image_size`.
    - "multiscale" draws the short side from 480 to 960.
    - "crop" draws it from 480 to 800 in steps of 32. Half of the time, it first resizes to 400,
      500 or 600 and crops sides of 384 to 600.
    """

    image_size: tuple[int, int]
    scaling: Scaling = "fixed"
    flip: bool = True

    def __call__(self, image: Tensor, target_at: TargetAt, random: Random) -> tuple[Tensor, Target]:
        """Change an image and its objects. `target_at` is asked for them once, after a resize."""
        short, long = self.image_size

        def scaled(pixels: int) -> int:
            return max(1, round(pixels * short / 800))

        side = 800
        if self.scaling == "multiscale":
            side = random.randint(480, 960)
        elif self.scaling == "crop":
            side = random.randrange(480, 801, 32)
            if random.random() < 0.5:
                image = resize_image(image, scaled(random.choice((400, 500, 600))), None)
                sides = scaled(random.randint(384, 600)), scaled(random.randint(384, 600))
                image, cropped = _crop(image, target_at(_size(image)), sides, random)
                target_at = partial(_resize, cropped, _size(image))
        image = resize_image(image, scaled(side), long)
        target = target_at(_size(image))
        if random.random() < 0.5 and self.flip:
            image, target = _flip(image, target)
        boxes = target["boxes"]
        keep = (boxes[:, 2:] - boxes[:, :2] > _MIN_BOX_SIDE).all(dim=1)
        return image, {key: value[keep] for key, value in target.items()}


def _size(image: Tensor) -> Size:
    return image.shape[-1], image.shape[-2]


def _resize(target: Target, old: Size, new: Size) -> Target:
    width, height = new
    boxes, _ = functional.resize_bounding_boxes(target["boxes"], old[::-1], [height, width])
    target = {**target, "boxes": boxes}
    if "masks" in target:
        masks = target["masks"]
        target["masks"] = (
            functional.resize(masks, [height, width], InterpolationMode.NEAREST_EXACT)
            if len(masks)
            else masks.new_zeros(0, height, width)
        )
    return target


def _crop(
    image: Tensor, target: Target, sides: tuple[int, int], random: Random
) -> tuple[Tensor, Target]:
    height, width = min(sides[0], image.shape[-2]), min(sides[1], image.shape[-1])
    top = random.randint(0, image.shape[-2] - height)
    left = random.randint(0, image.shape[-1] - width)
    window = (..., slice(top, top + height), slice(left, left + width))
    boxes = target["boxes"] - target["boxes"].new_tensor([left, top] * 2)
    target = {**target, "boxes": boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))}
    if "masks" in target:
        target["masks"] = target["masks"][window]
    return image[window], target


def _flip(image: Tensor, target: Target) -> tuple[Tensor, Target]:
    boxes = target["boxes"].clone()
    boxes[:, [0, 2]] = image.shape[-1] - boxes[:, [2, 0]]
    target = {**target, "boxes": boxes}
    if "masks" in target:
        target["masks"] = target["masks"].flip(-1)
    return image.flip(-1), target
