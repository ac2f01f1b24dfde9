"""Running a trained detector on whole images, with results in each image's own pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.v2.functional import pil_to_tensor

from unihead_models.data.images import read_image, to_rgb
from unihead_models.data.masks import Rle, encode_mask
from unihead_models.data.transforms import resize_image
from unihead_models.errors import UserError
from unihead_models.weights import card_of

DEFAULT_THRESHOLD = 0.3
_TOO_BRIGHT = 2  # Resampling and noise can overshoot 1 a little.


@dataclass(frozen=True)
class Detections:
    """The objects found in one image."""

    boxes: np.ndarray  # (N, 4), xyxy pixels
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,), indices into `classes`
    classes: Sequence[str]
    masks: list[Rle] | None = None  # COCO's run lengths, which `pycocotools.mask` decodes

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def names(self) -> list[str]:
        """Each object's class name."""
        return [self.classes[label] for label in self.labels]

    def with_classes(self, classes: Sequence[str]) -> "Detections":
        """Renumber the labels by name for another class list, and drop the classes it lacks."""
        label_of = {name: label for label, name in enumerate(classes)}
        labels = np.array([label_of.get(name, -1) for name in self.names], np.int64)
        keep = np.flatnonzero(labels >= 0)
        masks = None if self.masks is None else [self.masks[row] for row in keep]
        return Detections(self.boxes[keep], self.scores[keep], labels[keep], classes, masks)


def predict(
    model: nn.Module,
    image: str | PathLike[str] | Image.Image | Tensor,
    threshold: float = DEFAULT_THRESHOLD,
) -> Detections:
    """Return the objects that score at least `threshold`, best first.

    `model` comes from `load`. `image` is a file, a Pillow image, or a `(3, H, W)` RGB tensor,
    either uint8 or in [0, 1]. It is resized as the model's training images were.
    """
    pixels = _as_tensor(image)
    height, width = pixels.shape[1:]
    resized = resize_image(pixels, *card_of(model).image_size)
    return detect(model, resized, (width, height), threshold)


@torch.no_grad()
def detect(
    model: nn.Module, resized: Tensor, size: tuple[int, int], threshold: float = 0.0
) -> Detections:
    """Run `model` on a resized image, and scale the result to the original (width, height)."""
    image = resized.to(next(model.parameters()).device, non_blocking=True)
    (found,) = model([image / 255 if image.dtype == torch.uint8 else image.float()])
    keep = found["scores"] >= threshold
    limits = np.array(size * 2, np.float64)
    scale = limits / (resized.shape[:0:-1] * 2)
    masks = None
    if "masks" in found:
        masks = [_full_size_mask(mask, size) for mask in found["masks"][keep]]
    return Detections(
        boxes=(found["boxes"][keep].float().cpu().numpy() * scale).clip(0, limits),
        scores=found["scores"][keep].float().cpu().numpy().astype(np.float64),
        labels=found["labels"][keep].cpu().numpy(),
        classes=card_of(model).classes,
        masks=masks,
    )


def _full_size_mask(probabilities: Tensor, size: tuple[int, int]) -> Rle:
    full = functional.interpolate(probabilities[None].float(), size[::-1], mode="bilinear")
    return encode_mask((full[0, 0] > 0.5).cpu().numpy())


def _as_tensor(image: object) -> Tensor:
    if isinstance(image, Image.Image):
        return pil_to_tensor(to_rgb(ImageOps.exif_transpose(image)))
    if isinstance(image, str | PathLike):
        return pil_to_tensor(read_image(Path(image)))
    if not (isinstance(image, Tensor) and image.ndim == 3 and len(image) == 3 and image.numel()):
        raise UserError("An image must be a path, a Pillow image or a (3, H, W) tensor.")
    if image.dtype == torch.uint8:
        return image
    brightest = image.float().max()
    if not (image.is_floating_point() and brightest <= _TOO_BRIGHT):
        raise UserError(
            "An image tensor must be uint8, or floating point in [0, 1]. This one is "
            f"{image.dtype}, with values up to {brightest:g}."
        )
    return image
