"""A split of a data set, held in flat arrays.

Reading a Python object changes its reference count, which makes a forked loader worker copy the
page that it lies on. So nothing here keeps a Python object for each image or each box.
"""

import hashlib
import pickle
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from unihead_models.data.images import check_header, read_image
from unihead_models.data.masks import Rle, decode_mask, to_rle
from unihead_models.data.records import Split
from unihead_models.errors import UserError

Target = dict[str, Tensor]

_HEADER_THREADS = 8  # They hide the latency of network storage.


class PackedList:
    """A read-only list of values, all pickled into one buffer."""

    def __init__(self, values: Iterable[Any]) -> None:
        items = [pickle.dumps(value) for value in values]
        self._ends = np.fromiter(accumulate(map(len, items), initial=0), np.int64)
        self._buffer = b"".join(items)

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self._buffer[self._ends[index] : self._ends[index + 1]])


class DetectionDataset(Dataset[tuple[Tensor, Target]]):
    """Images with the objects that training uses, at their own size.

    An item is a `(3, H, W)` RGB tensor in [0, 1], and a dict of `boxes` (xyxy pixels), `labels`
    (indices into `classes`) and, if `with_masks` is set, `masks` (`(N, H, W)` uint8). That is
    the default where every such object has a mask.

    The arrays `boxes`, `labels`, `areas`, `crowd` and `difficult` hold every annotated object as
    its file gave it, for scoring. `objects_of` says which rows are an image's.
    """

    def __init__(self, split: Split, name: str) -> None:
        if not split.images:
            raise UserError(f"The split {name!r} has no images.")
        self.name = name
        self.format = split.format
        self.classes = split.classes
        self.categories = split.categories
        self.notes = split.notes
        self.files = PackedList(image.file for image in split.images)
        self.ids = PackedList(image.id for image in split.images)
        self.sizes = np.array([image.size for image in split.images], np.int64)
        counts = [len(image.objects) for image in split.images]
        self._starts = np.cumsum([0, *counts])
        self._image_of = np.repeat(np.arange(len(counts)), counts)

        objects = [found for image in split.images for found in image.objects]
        self.boxes = np.array([found.box for found in objects], np.float64).reshape(-1, 4)
        self.labels = np.array([found.label for found in objects], np.int64)
        self.areas = np.array([found.area for found in objects], np.float64)
        self.crowd = np.array([found.crowd for found in objects], bool)
        self.difficult = np.array([found.difficult for found in objects], bool)
        self._has_mask = np.array([bool(found.segmentation) for found in objects], bool)
        self._segmentations = PackedList(found.segmentation for found in objects)

        limits = np.tile(self.sizes[self._image_of], 2)
        self._clipped = self.boxes.clip(0, limits).astype(np.float32)
        self._empty = (self._clipped[:, 2:] - self._clipped[:, :2]).min(axis=1) <= 0
        self.trained_on = ~(self._empty | self.crowd | self.difficult)
        self.has_masks = bool(self._has_mask.any() and self._has_mask[self.trained_on].all())
        self.with_masks = self.has_masks

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        index = range(len(self))[index]
        return self.pixels(index) / 255, self.target(index)

    def size(self, index: int) -> tuple[int, int]:
        """Return an image's width and height."""
        width, height = self.sizes[index].tolist()
        return width, height

    def pixels(self, index: int) -> Tensor:
        """Return an image as a `(3, H, W)` uint8 tensor."""
        image = read_image(self.files[index], self.size(index))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1)

    def objects_of(self, index: int) -> np.ndarray:
        """Return the rows of all of an image's objects."""
        return np.arange(self._starts[index], self._starts[index + 1])

    def target(self, index: int) -> Target:
        """Return the objects of an image that training uses, clipped to the image."""
        rows = self.objects_of(index)
        rows = rows[self.trained_on[rows]]
        arrays = {"boxes": self._clipped[rows], "labels": self.labels[rows]}
        if self.with_masks:
            width, height = self.size(index)
            masks = [decode_mask(self.mask(row)) for row in rows]
            arrays["masks"] = np.array(masks, np.uint8).reshape(-1, height, width)
        return {key: torch.from_numpy(array) for key, array in arrays.items()}

    def mask(self, row: int) -> Rle:
        """Return an object's mask, or its box as a mask if it has none."""
        index = self._image_of[row]
        x0, y0, x1, y1 = self._clipped[row].tolist()
        segmentation = self._segmentations[row] or [[x0, y0, x1, y0, x1, y1, x0, y1]]
        try:
            return to_rle(segmentation, self.size(index))
        except ValueError as error:
            position = row - self._starts[index] + 1
            raise UserError(f"Object {position} of {self.files[index]}: {error}.") from error

    def require_masks(self, purpose: str) -> None:
        """Raise unless every object that training uses has a mask."""
        if not self._has_mask.any() and self.trained_on.any():
            raise UserError(f"{purpose} needs masks, but {self.name!r} has only boxes.")
        if (missing := self.trained_on & ~self._has_mask).any():
            raise UserError(
                f"{purpose} needs masks, but {missing.sum():,} objects of {self.name!r} have only "
                f"boxes, in {self._first_files(missing)}."
            )

    def problems(self) -> list[str]:
        """Describe what training leaves out, or cannot learn."""
        problems = list(self.notes)
        if self._empty.any():
            problems.append(
                f"Boxes with no area inside their image, left out of training: "
                f"{self._empty.sum():,}, in {self._first_files(self._empty)}."
            )
        if len(self.boxes) and np.abs(self.boxes).max() <= 2:
            problems.append("No box reaches past 2 pixels. Are they fractions of the image's size?")
        counts = self.class_counts()
        if absent := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            problems.append(f"Classes with no objects: {_first_few(absent)}.")
        return problems

    def class_counts(self) -> list[int]:
        """Count each class's objects that training uses."""
        return np.bincount(self.labels[self.trained_on], minlength=len(self.classes)).tolist()

    def count_empty_images(self) -> int:
        """Count the images with no object that training uses."""
        return len(self) - len(np.unique(self._image_of[self.trained_on]))

    def count_shared_images(self, other: "DetectionDataset") -> int:
        """Count the image files that `other` has too."""
        own, others = ({data.files[i] for i in range(len(data))} for data in (self, other))
        return len(own & others)

    def check_headers(self) -> None:
        """Raise if a file is no image, or not of its annotated size, without decoding any."""

        def check(indices: np.ndarray) -> None:
            for index in indices:
                check_header(self.files[index], self.size(index))

        with ThreadPoolExecutor(_HEADER_THREADS) as pool:
            list(pool.map(check, np.array_split(np.arange(len(self)), len(self) // 256 + 1)))

    def fingerprint(self) -> str:
        """Return the split's name, and a hash of its annotations that is the same anywhere."""
        digest = hashlib.sha256(ascii(self.classes).encode())
        for array in (self.sizes, self._starts, self.boxes, self.labels, self.trained_on):
            digest.update(array.tobytes())
        return f"{self.name} ({digest.hexdigest()[:16]})"

    def _first_files(self, objects: np.ndarray) -> str:
        return _first_few([Path(self.files[i]).name for i in np.unique(self._image_of[objects])])


def _first_few(names: list[str], limit: int = 3) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
