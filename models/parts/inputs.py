"""Checks a detector's images and targets, and packs each list into padded tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

Target = Mapping[str, Any]

# The most (object, candidate) pairs that are compared at once: 32 MB for each float32 temporary.
PAIRS_PER_CHUNK = 1 << 23


def constant(values: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """Python numbers as a tensor. A blocking copy would wait for the GPU's whole queue."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def round_up(size: Any, multiple: int) -> Any:
    """The next multiple at or above an integer, or each integer of a tensor."""
    return (size + multiple - 1) // multiple * multiple


def chunks(rows: int, columns: int, device: torch.device) -> Iterator[slice]:
    """Slices of a table's rows, each small enough to compute at once."""
    pairs = PAIRS_PER_CHUNK // (16 if device.type == "cpu" else 1)  # A CPU's stay in its cache.
    step = max(pairs // max(columns, 1), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


@dataclass(frozen=True)
class Normalization:
    """The pixels that a backbone expects: `(image - mean) / std`, for an image in [0, 1]."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False


@dataclass(frozen=True)
class ImageBatch:
    """Normalised images, padded with zeros at the bottom and right."""

    pixels: Tensor  # (B, 3, H, W), channels last
    sizes: list[tuple[int, int]]  # each image's own (height, width)
    extents: Tensor  # (B, 2): the same as (width, height), on the device
    maybe_padded: bool  # false only if every image fills the batch

    @classmethod
    def pack(
        cls,
        images: Sequence[Tensor],
        normalization: Normalization,
        multiple: int,
        dtype: torch.dtype,
    ) -> "ImageBatch":
        """Pads to the largest image, rounded up to `multiple`."""
        _check_images(images)
        device = images[0].device
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        height, width = (
            round_up(reduce(torch.sym_max, sides), multiple) for sides in zip(*sizes, strict=True)
        )
        mean, std = constant([normalization.mean, normalization.std], device)[..., None, None]

        def prepare(image: Tensor) -> Tensor:
            image = ((image.flip(0) if normalization.bgr else image) - mean) / std
            padding = (0, width - image.shape[2], 0, height - image.shape[1])
            return F.pad(image.to(dtype), padding).permute(1, 2, 0)

        pixels = torch.stack([prepare(image) for image in images]).permute(0, 3, 1, 2)
        extents = constant([(w, h) for h, w in sizes], device, torch.int64)
        return cls(pixels, sizes, extents, multiple > 1 or any(s != sizes[0] for s in sizes[1:]))


@dataclass(frozen=True)
class Objects:
    """A batch's objects, padded to `G` for each image with unit boxes of class 0. `G >= 1`."""

    boxes: Tensor  # (B, G, 4), float32
    labels: Tensor  # (B, G)
    present: Tensor  # (B, G), false at padding
    counts: list[int]

    @classmethod
    def pack(cls, targets: Sequence[Target], num_classes: int, device: torch.device) -> "Objects":
        """Pads the targets where they are, and moves them to `device`.

        Those on a GPU are checked only afterwards, so their bad rows are made harmless.
        """
        counts = [len(target["boxes"]) for target in targets]
        shape, home = (len(targets), max(*counts, 1)), targets[0]["boxes"].device
        unit = constant([0, 0, 1, 1], home)
        boxes = unit.repeat(*shape, 1)
        labels = torch.zeros(shape, dtype=torch.int64, device=home)
        for index, (target, count) in enumerate(zip(targets, counts, strict=True)):
            if count:
                boxes[index, :count] = target["boxes"]
                labels[index, :count] = target["labels"]
        if _is_on_gpu(boxes):
            boxes = boxes.where(_is_box(boxes)[..., None], unit)
            labels = labels.clamp(0, num_classes - 1)
        present = torch.arange(shape[1], device=device) < constant(counts, device)[:, None]
        # A copy to the CPU must block, or it would be read before it has arrived.
        boxes, labels = (x.to(device, non_blocking=home.type == "cpu") for x in (boxes, labels))
        return cls(boxes, labels, present, counts)

    def chunks(self, candidates: int) -> Iterator[slice]:
        """Slices of the `G` axis, each small enough to compare with that many candidates."""
        images, objects = self.labels.shape
        return chunks(objects, images * candidates, self.labels.device)


def check_targets(targets: Sequence[Target] | None, batch: ImageBatch, masks: bool) -> None:
    """Raises unless each image has a target of the right form, with masks if `masks`."""
    if targets is None:
        raise ValueError("training mode needs targets; call model.eval() to get detections")
    if isinstance(targets, Mapping) or len(targets) != len(batch.sizes):
        came = "one dict" if isinstance(targets, Mapping) else len(targets)
        raise ValueError(f"targets must be a list of {len(batch.sizes)}, one per image; got {came}")
    for index, (target, size) in enumerate(zip(targets, batch.sizes, strict=True)):
        name = f"targets[{index}]"
        _check_target_form(target, name)
        if masks:
            expected = (len(target["boxes"]), *size)
            shape = tuple(_field(target, "masks", name).shape)
            if shape != expected and (expected[0] or shape[:1] != (0,)):
                raise ValueError(f"{name}['masks'] must have shape {expected}; got {shape}")


@contextmanager
def checking_values(targets: Sequence[Target], num_classes: int) -> Iterator[None]:
    """Raises for a bad box or label: before the block, or after it if the targets are on a GPU.

    Reading them at once would drain the GPU's queue. So their copy is queued first, and is read
    only when the block's work has been queued behind it.
    """
    home = targets[0]["boxes"]
    later = _is_on_gpu(home)
    copies = [
        [x.to("cpu", non_blocking=later and x.device == home.device) for x in pair]
        for pair in ((target["boxes"].detach(), target["labels"]) for target in targets)
    ]
    if not later:
        _check_target_values(copies, num_classes)
        yield
        return
    copied = torch.cuda.current_stream(home.device).record_event()
    yield
    if not copied.query():  # The GPU is a whole forward pass behind, so it stays busy meanwhile.
        copied.synchronize()
    _check_target_values(copies, num_classes)


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _is_box(boxes: Tensor) -> Tensor:
    return boxes.isfinite().all(-1) & (boxes[..., 2:] > boxes[..., :2]).all(-1)


def _check_images(images: Sequence[Tensor]) -> None:
    if len(images) == 0:
        raise ValueError("images is empty; expected a list of (3, H, W) tensors")
    for index, image in enumerate(images):
        if not isinstance(image, Tensor) or not image.is_floating_point():
            came = image.dtype if isinstance(image, Tensor) else type(image).__name__
            raise TypeError(f"images[{index}] must be a float tensor in [0, 1]; got {came}")
        if image.ndim != 3 or image.shape[0] != 3 or image.numel() == 0:
            raise ValueError(
                f"images[{index}] must have shape (3, H, W); got {tuple(image.shape)}. "
                "A detector takes a list of RGB images"
            )


def _field(target: Target, key: str, name: str) -> Tensor:
    if not isinstance(target, Mapping):
        raise TypeError(f"{name} must be a dict; got {type(target).__name__}")
    if key not in target:
        raise ValueError(f"{name} has no '{key}'")
    if not isinstance(target[key], Tensor):
        raise TypeError(f"{name}['{key}'] must be a tensor; got {type(target[key]).__name__}")
    return target[key]


def _check_target_form(target: Target, name: str) -> None:
    boxes, labels = _field(target, "boxes", name), _field(target, "labels", name)
    if boxes.shape != (0,) and (boxes.ndim != 2 or boxes.shape[1] != 4):
        raise ValueError(f"{name}['boxes'] must have shape (N, 4); got {tuple(boxes.shape)}")
    if labels.shape != boxes.shape[:1]:
        raise ValueError(
            f"{name}['labels'] must have shape ({len(boxes)},), one for each box; "
            f"got {tuple(labels.shape)}"
        )
    if len(labels) and (labels.is_floating_point() or labels.dtype == torch.bool):
        raise TypeError(f"{name}['labels'] must hold integers; got {labels.dtype}")


def _check_target_values(targets: Sequence[Sequence[Tensor]], num_classes: int) -> None:
    for image, (boxes, labels) in enumerate(targets):
        good_box, labels = _is_box(boxes.float().reshape(-1, 4)), labels.long()
        faults = ~(good_box & (labels >= 0) & (labels < num_classes))
        if not faults.any():
            continue
        row = int(faults.nonzero()[0])
        if good_box[row]:
            raise ValueError(
                f"targets[{image}]['labels'][{row}] is {labels[row].item()}; "
                f"labels run from 0 to {num_classes - 1}, with no background class"
            )
        raise ValueError(
            f"targets[{image}]['boxes'][{row}] is {boxes[row].tolist()}; "
            "a box is a finite (x1, y1, x2, y2) with x2 > x1 and y2 > y1"
        )
