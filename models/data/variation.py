"""Scale, crop, colour and mosaic augmentation, which keep a model from memorising few images."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random

import torch
from torch import Tensor
from torchvision.ops import box_area
from torchvision.transforms.v2 import functional

from unihead_models.common.choices import Strength
from unihead_models.data.dataset import Target
from unihead_models.data.transforms import Augmentation, TargetAt, fitted_size

Sample = tuple[Tensor, TargetAt]

_GREY = 114
_LEAST_VISIBLE = 0.2  # of a box's area. With less, it is no longer an example of its class.
_FULL_USE_EPOCHS = 30
_PLAIN_ENDING = 1 / 6


@dataclass(frozen=True)
class Variation:
    """How much, and how often, training images are changed beyond the papers' flip and resize."""

    share: float  # of the images
    epochs: int  # The later ones are left plain, so that a run ends on what it will be shown.
    zoom: float  # the largest factor, in or out
    colour: float  # the largest relative change of brightness, contrast and saturation
    hue: float  # the largest turn, as a share of the colour wheel
    mosaic: float  # the share of the changed images that are put together from four

    @classmethod
    def of(cls, strength: Strength, epochs: int) -> "Variation | None":
        """Return a strength's settings for a run of `epochs`."""
        until = epochs - math.floor(epochs * _PLAIN_ENDING)
        # Images that are shown only a few times are not memorised, and changing them slows a run.
        share = min(1, epochs / _FULL_USE_EPOCHS)
        return {
            "standard": cls(share, until, zoom=1.4, colour=0.25, hue=0.015, mosaic=0.5),
            "strong": cls(1, until, zoom=2, colour=0.4, hue=0.03, mosaic=1),
        }.get(strength)

    def applies(self, epoch: int, random: Random) -> bool:
        """Decide whether to change an image."""
        return epoch < self.epochs and random.random() < self.share

    def __call__(
        self, sample: Sample, another: Callable[[], Sample], plain: Augmentation, random: Random
    ) -> tuple[Tensor, Target]:
        """Return a changed image of the size that `plain` would give. A mosaic draws `another`."""
        width, height = fitted_size(sample[0], *plain.image_size)
        xs, ys = [0, width], [0, height]
        if random.random() < self.mosaic and min(width, height) >= 4:
            xs.insert(1, round(width * random.uniform(0.25, 0.75)))
            ys.insert(1, round(height * random.uniform(0.25, 0.75)))
        canvas = sample[0].new_full((3, height, width), _GREY)
        targets: list[Target] = []
        for top, bottom in pairwise(ys):
            for left, right in pairwise(xs):
                zoom = self.zoom ** random.uniform(-1, 1)
                short, long = (max(1, round(side * zoom)) for side in plain.image_size)
                resize = replace(plain, image_size=(short, long), scaling="fixed")
                image, target = resize(*(another() if targets else sample), random)
                targets.append(_paste(canvas, image, target, (left, right), (top, bottom), random))
        joined = {key: torch.cat([target[key] for target in targets]) for key in targets[0]}
        return self._recolour(canvas, random), joined

    def _recolour(self, image: Tensor, random: Random) -> Tensor:
        for adjust in (
            functional.adjust_brightness,
            functional.adjust_contrast,
            functional.adjust_saturation,
        ):
            image = adjust(image, 1 + random.uniform(-self.colour, self.colour))
        return functional.adjust_hue(image, random.uniform(-self.hue, self.hue))


def _paste(
    canvas: Tensor,
    image: Tensor,
    target: Target,
    across: tuple[int, int],
    down: tuple[int, int],
    random: Random,
) -> Target:
    """Put an image at a random place in a tile of `canvas`, and return the objects that show."""
    x, left, right = _place(image.shape[2], *across, random)
    y, top, bottom = _place(image.shape[1], *down, random)
    source = (..., slice(top - y, bottom - y), slice(left - x, right - x))
    canvas[:, top:bottom, left:right] = image[source]

    whole = target["boxes"] + torch.tensor([x, y] * 2)
    boxes = whole.clamp(whole.new_tensor([left, top] * 2), whole.new_tensor([right, bottom] * 2))
    keep = box_area(boxes) >= _LEAST_VISIBLE * box_area(whole)
    shown = {"boxes": boxes[keep], "labels": target["labels"][keep]}
    if "masks" in target:
        shown["masks"] = canvas.new_zeros(len(shown["boxes"]), *canvas.shape[1:])
        shown["masks"][:, top:bottom, left:right] = target["masks"][source][keep]
    return shown


def _place(length: int, start: int, end: int, random: Random) -> tuple[int, int, int]:
    """Along one axis: where an image begins, and the part of the tile that it covers."""
    origin = random.randint(*sorted((start, end - length)))
    return origin, max(start, origin), min(end, origin + length)
