"""Running a trained detector on whole images, with results in each image's own pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import pil_to_tensor

from unihead_models.data.contrast import PixelRange
from unihead_models.data.images import read_image, to_rgb
from unihead_models.data.masks import Rle, encode_mask
from unihead_models.data.transforms import resize_image
from unihead_models.deploy.crowding import MAX_DETECTIONS
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.card import card_of

DEFAULT_THRESHOLD = 0.3
_CROWD_LIMIT = 1000
_TOO_BRIGHT = 2  # Resampling and noise can overshoot 1 a little.


@dataclass(frozen=True)
class Detections:
    """The objects found in one image."""

    boxes: np.ndarray  # (N, 4), xyxy pixels
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,), indices into `classes`
    classes: Sequence[str]
    masks: list[Rle] | None = None  # COCO's run lengths, which `pycocotools.mask` decodes
    boxes_are_from_masks: bool = False  # as in a results file that gives none
    is_cut_short: bool = False  # The limit on their number was reached, by confident ones alone.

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
        boxes, scores, labels = self.boxes[keep], self.scores[keep], labels[keep]
        return replace(
            self, boxes=boxes, scores=scores, labels=labels, classes=classes, masks=masks
        )


def predict(
    model: Detector,
    image: str | PathLike[str] | Image.Image | Tensor,
    threshold: float = DEFAULT_THRESHOLD,
    *,
    max_detections: int | None = None,
) -> Detections:
    """Return the objects that score at least `threshold`, best first.

    `model` comes from `load`. `image` is a file, a Pillow image, or a `(3, H, W)` RGB tensor,
    either uint8 or in [0, 1]. It is resized as the model's training images were.
    `max_detections` is by default the model's own limit, or more in an image that fills it.
    """
    if max_detections is not None and not 1 <= max_detections <= MAX_DETECTIONS:
        raise UserError(f"max_detections must be 1 to {MAX_DETECTIONS:,}; got {max_detections}.")
    pixels = _as_tensor(image, card_of(model).pixel_range)
    height, width = pixels.shape[1:]
    resized = resize_image(pixels, *card_of(model).image_size)
    model = model.with_limits(max_detections, min(threshold, model.limits.min_score))
    found = detect(model, resized, (width, height), threshold)
    if found.is_cut_short and max_detections is None:
        roomier = model.with_limits(min(max(_CROWD_LIMIT, 3 * len(found)), MAX_DETECTIONS))
        return detect(roomier, resized, (width, height), threshold)
    return found


@torch.no_grad()
def detect(
    model: Detector, resized: Tensor, size: tuple[int, int], threshold: float = 0.0
) -> Detections:
    """Run `model` on a resized image, and scale the result to the original (width, height)."""
    limit, model = model.limits.max_detections, model.with_lazy_masks()
    image = resized.to(next(model.parameters()).device, non_blocking=True)
    (found,) = model([image / 255 if image.dtype == torch.uint8 else image.float()])
    scores = found["scores"].float().cpu()
    keep = (scores >= threshold).nonzero()[:, 0].numpy()
    corner = np.array(size * 2, np.float64)
    scale = corner / (resized.shape[:0:-1] * 2)
    masks = None
    if "masks" in found:
        masks = [_full_size_mask(found["masks"][row], size) for row in keep.tolist()]
    return Detections(
        boxes=(found["boxes"].float().cpu().numpy()[keep] * scale).clip(0, corner),
        scores=scores.numpy()[keep].astype(np.float64),
        labels=found["labels"].cpu().numpy()[keep],
        classes=card_of(model).classes,
        masks=masks,
        is_cut_short=int((scores >= max(threshold, DEFAULT_THRESHOLD)).sum()) == limit,
    )


def _full_size_mask(probabilities: Tensor, size: tuple[int, int]) -> Rle:
    full = functional.interpolate(probabilities[None].float(), size[::-1], mode="bilinear")
    return encode_mask((full[0, 0] > 0.5).cpu().numpy())


def _as_tensor(image: object, pixel_range: PixelRange | None) -> Tensor:
    if isinstance(image, Image.Image):
        return pil_to_tensor(to_rgb(ImageOps.exif_transpose(image), pixel_range))
    if isinstance(image, str | PathLike):
        return pil_to_tensor(read_image(Path(image), pixel_range=pixel_range))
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
