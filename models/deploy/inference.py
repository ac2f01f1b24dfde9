"""Running a trained detector on whole images, with results in each image's own pixels."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import overload

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from unihead_models.data.masks import Rle, encode_mask
from unihead_models.data.records import Size
from unihead_models.data.transforms import resize_image
from unihead_models.deploy.controls import Controls
from unihead_models.deploy.crowding import MAX_DETECTIONS
from unihead_models.deploy.detections import Classes, Detections
from unihead_models.deploy.sources import Source, as_tensor
from unihead_models.detectors.base import Detector
from unihead_models.storage.card import card_of

DEFAULT_THRESHOLD = 0.3
_CROWD_LIMIT = 1000
# Beyond these, a batch only takes more memory. A CPU is fastest while it fits in the cache.
_BATCH_PIXELS = {"cpu": 4 * 240 * 320}
_GPU_BATCH_PIXELS = 4 * 800 * 1333
_MAX_BATCH = 16


@overload
def predict(
    model: Detector,
    image: Source,
    threshold: float = ...,
    *,
    nms_iou: float | None = ...,
    max_detections: int | None = ...,
    classes: Classes | None = ...,
) -> Detections: ...


@overload
def predict(
    model: Detector,
    image: list[Source] | tuple[Source, ...],
    threshold: float = ...,
    *,
    nms_iou: float | None = ...,
    max_detections: int | None = ...,
    classes: Classes | None = ...,
) -> list[Detections]: ...


def predict(
    model: Detector,
    image: Source | list[Source] | tuple[Source, ...],
    threshold: float = DEFAULT_THRESHOLD,
    *,
    nms_iou: float | None = None,
    max_detections: int | None = None,
    classes: Classes | None = None,
) -> Detections | list[Detections]:
    """Return the objects that score at least `threshold`, best first. A list gives a list.

    Args:
        model: From `load` or `train`.
        image: A file, a Pillow image, a `(H, W, 3)` RGB array or a `(3, H, W)` RGB tensor, either
            uint8 or in [0, 1]. It is resized as the model's training images were.
        nms_iou: Of two boxes of a class that overlap by more, the weaker goes.
        max_detections: By default the model's own limit, or more in an image that fills it.
        classes: The names or labels of the only classes to report.
    """
    controls = Controls(threshold, nms_iou, max_detections, classes)
    images = image if isinstance(image, list | tuple) else [image]
    with evaluating(model):
        found = list(predict_each(model, images, controls))
    return found if isinstance(image, list | tuple) else found[0]


def predict_each(
    model: Detector, images: Iterable[Source], controls: Controls
) -> Iterator[Detections]:
    """Yield each image's detections, holding only one batch at a time."""
    model, threshold = controls.limit(model), controls.threshold or 0.0
    pixel_range = card_of(model).pixel_range
    for batch in _batches(model, images):
        sources, resized, sizes = zip(*batch, strict=True)
        for n, found in enumerate(detect(model, resized, sizes, threshold)):
            if found.is_cut_short and controls.max_detections is None:
                roomier = model.with_limits(min(max(_CROWD_LIMIT, 3 * len(found)), MAX_DETECTIONS))
                (found,) = detect(roomier, [resized[n]], [sizes[n]], threshold)
            yield replace(found, source=sources[n], pixel_range=pixel_range)


@contextmanager
def evaluating(model: Detector) -> Iterator[None]:
    """Put a model that is being trained in eval mode, for a block."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _batches(
    model: Detector, images: Iterable[Source]
) -> Iterator[list[tuple[Source, Tensor, Size]]]:
    """Group neighbours of one size. Padding to another's would change an image's detections."""
    card = card_of(model)
    budget = _BATCH_PIXELS.get(next(model.parameters()).device.type, _GPU_BATCH_PIXELS)
    batch: list[tuple[Source, Tensor, Size]] = []
    for source in images:
        pixels = as_tensor(source, card.pixel_range)
        resized = resize_image(pixels, *card.image_size)
        if batch and resized.shape != batch[0][1].shape:
            yield batch
            batch = []
        batch.append((source, resized, (pixels.shape[2], pixels.shape[1])))
        if len(batch) >= min(_MAX_BATCH, budget // resized[0].numel()):
            yield batch
            batch = []
    if batch:
        yield batch


@torch.no_grad()
def detect(
    model: Detector, resized: Sequence[Tensor], sizes: Sequence[Size], threshold: float = 0.0
) -> list[Detections]:
    """Run `model` on resized images, and scale the results to the originals' `sizes`."""
    limit, model = model.limits.max_detections, model.with_lazy_masks()
    device = next(model.parameters()).device
    images = [image.to(device, non_blocking=device.type == "cuda") for image in resized]
    outputs = model([x / 255 if x.dtype == torch.uint8 else x.float() for x in images])
    results = []
    for found, image, size in zip(outputs, images, sizes, strict=True):
        scores = found["scores"].float().cpu()
        keep = (scores >= threshold).nonzero()[:, 0].numpy()
        corner = np.array(size * 2, np.float64)
        scale = corner / (image.shape[:0:-1] * 2)
        masks = None
        if "masks" in found:
            masks = [_full_size_mask(found["masks"][row], size) for row in keep.tolist()]
        results.append(
            Detections(
                boxes=(found["boxes"].float().cpu().numpy()[keep] * scale).clip(0, corner),
                scores=scores.numpy()[keep].astype(np.float64),
                labels=found["labels"].cpu().numpy()[keep],
                classes=card_of(model).classes,
                masks=masks,
                is_cut_short=int((scores >= max(threshold, DEFAULT_THRESHOLD)).sum()) == limit,
            )
        )
    return results


def _full_size_mask(probabilities: Tensor, size: tuple[int, int]) -> Rle:
    full = functional.interpolate(probabilities[None].float(), size[::-1], mode="bilinear")
    return encode_mask((full[0, 0] > 0.5).cpu().numpy())
