"""A split of a data set, held in flat arrays.

Reading a Python object changes its reference count, which makes a forked loader worker copy the
page that it lies on. So nothing here keeps a Python object for each image or each box.
"""

import copy
import hashlib
import os
import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.v2.functional import resize_bounding_boxes

from unihead_models.common.terminal import first_few
from unihead_models.data.images import identity, read_header, read_image
from unihead_models.data.masks import Rle, decode_mask, to_rle
from unihead_models.data.records import Size, Split
from unihead_models.data.survey import map_files
from unihead_models.errors import UserError

Target = dict[str, Tensor]
Part = Literal["whole", "rest", "fifth"]

_PICKLE_PROTOCOL = 4  # Fixed, since the fingerprint hashes the bytes.
_FRACTIONS = "No box reaches past 2 pixels. Are they fractions of the image's size?"
_OF_IMAGES = ("files", "ids", "sizes", "_suspect")
_OF_OBJECTS = ("boxes", "labels", "areas", "crowd", "difficult", "ignored", "_has_mask")


class PackedList:
    """A read-only list of values, all pickled into one buffer."""

    def __init__(self, values: Iterable[Any]) -> None:
        items = [pickle.dumps(value, _PICKLE_PROTOCOL) for value in values]
        self._ends = np.fromiter(accumulate(map(len, items), initial=0), np.int64)
        self.buffer = b"".join(items)

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self.buffer[self._ends[index] : self._ends[index + 1]])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self._ends) - 1))

    def take(self, indices: np.ndarray, axis: Literal[0]) -> "PackedList":
        """Return some of the values, as an array's `take` does."""
        return PackedList(self[index] for index in indices)


class DetectionDataset(Dataset[tuple[Tensor, Target]]):
    """Images with the objects that training uses, at their own size.

    An item is a `(3, H, W)` RGB tensor in [0, 1], and a dict of `boxes` (xyxy pixels), `labels`
    (indices into `classes`) and, if `with_masks` is set, `masks` (`(N, H, W)` uint8). That is
    the default where every such object has a mask. Images of more than 8 bits are scaled from
    `pixel_range`.

    The arrays `boxes`, `labels`, `areas`, `crowd`, `difficult` and `ignored` hold every annotated
    object, for scoring. `objects_of` says which rows are an image's. The images are the `part` of
    the layout's split `source`.
    """

    def __init__(self, split: Split, name: str, source: str, part: Part = "whole") -> None:
        self.name, self.source, self.part = name, source, part
        self.format = split.format
        self.classes = split.classes
        self.categories = split.categories
        self.notes = split.notes
        self.pixel_range = split.pixel_range
        self._upright = split.upright
        self._version_1_digest = _version_1_digest(split)
        self.files = PackedList(image.file for image in split.images)
        self.ids = PackedList(image.id for image in split.images)
        self.sizes = np.array([image.size(split.upright) for image in split.images], np.int64)
        self._suspect = np.array([not image.fits_its_file() for image in split.images], bool)

        objects = [found for image in split.images for found in image.objects]
        self.boxes = np.array([found.box for found in objects], np.float64).reshape(-1, 4)
        self.labels = np.array([found.label for found in objects], np.int64)
        self.areas = np.array([found.area for found in objects], np.float64)
        self.crowd = np.array([found.crowd for found in objects], bool)
        self.difficult = np.array([found.difficult for found in objects], bool)
        self.ignored = np.array([found.ignored for found in objects], bool)
        self._has_mask = np.array([bool(found.segmentation) for found in objects], bool)
        self._segmentations = PackedList(found.segmentation for found in objects)
        self._index([len(image.objects) for image in split.images])
        self.has_masks = bool(self._has_mask.any() and self._has_mask[self.trained_on].all())
        self.with_masks = self.has_masks

    def _index(self, counts: Sequence[int]) -> None:
        """Derive the rest from the arrays, given each image's number of objects."""
        if not counts:
            raise UserError(f"The split {self.name!r} has no images.")
        self._starts = np.cumsum([0, *counts])
        self._image_of = np.repeat(np.arange(len(counts)), counts)
        self._clipped, self._empty = _clip(self.boxes, self.sizes[self._image_of])
        self.trained_on = ~(self._empty | self.crowd | self.difficult | self.ignored)
        self._identities: np.ndarray | None = None

    def subset(self, indices: Sequence[int] | np.ndarray, name: str) -> "DetectionDataset":
        """Return some of the images, read in the same way."""
        chosen = np.unique(np.asarray(indices, np.int64))
        rows = np.flatnonzero(np.isin(self._image_of, chosen))
        subset = copy.copy(self)
        subset.name, subset._version_1_digest = name, ""
        for fields, kept in ((_OF_IMAGES, chosen), ((*_OF_OBJECTS, "_segmentations"), rows)):
            for field in fields:
                setattr(subset, field, getattr(self, field).take(kept, axis=0))
        subset._index(np.diff(self._starts)[chosen].tolist())
        return subset

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        index = range(len(self))[index]
        return self.pixels(index) / 255, self.target(index)

    def size(self, index: int) -> Size:
        """Return an image's width and height."""
        width, height = self.sizes[index].tolist()
        return width, height

    def image(self, index: int) -> Image.Image:
        """Return an image in RGB, the way up that it was labelled."""
        image = read_image(self.files[index], pixel_range=self.pixel_range, upright=self._upright)
        self._check_size(index, image.size)
        return image

    def pixels(self, index: int) -> Tensor:
        """Return an image as a `(3, H, W)` uint8 tensor."""
        return torch.from_numpy(np.array(self.image(index))).permute(2, 0, 1)

    def objects_of(self, index: int) -> np.ndarray:
        """Return the rows of all of an image's objects."""
        return np.arange(self._starts[index], self._starts[index + 1])

    def target(self, index: int, size: Size | None = None) -> Target:
        """Return the objects that training uses, clipped to the image, as if it were of `size`."""
        rows = self.objects_of(index)
        rows = rows[self.trained_on[rows]]
        width, height = size or self.size(index)
        boxes = torch.from_numpy(self._clipped[rows])
        if size:
            boxes, _ = resize_bounding_boxes(boxes, self.size(index)[::-1], [height, width])
        target = {"boxes": boxes, "labels": torch.from_numpy(self.labels[rows])}
        if self.with_masks:
            masks = np.empty((len(rows), height, width), np.uint8)
            for mask, row in zip(masks, rows, strict=True):
                mask[:] = decode_mask(self.mask(row), size)
            target["masks"] = torch.from_numpy(masks)
        return target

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

    def require_objects(self) -> None:
        """Raise if training would have nothing to learn from, and say why."""
        if self._in_fractions():
            raise UserError(f"{self.name!r}: {_FRACTIONS}")
        if not self.trained_on.any():
            reasons = " ".join(self._left_out()) or "It has no labelled objects."
            raise UserError(f"There is nothing to train on in {self.name!r}. {reasons}")

    def image_folder(self) -> Path:
        """Return the innermost folder that holds all the images."""
        folders = {os.path.dirname(file) for file in self.files}  # noqa: PTH120
        return Path(os.path.commonpath([Path(folder).absolute() for folder in folders]))

    def problems(self) -> list[str]:
        """Describe what training leaves out, or cannot learn."""
        problems = [*self.notes, *self._left_out()]
        if self._in_fractions():
            problems.append(_FRACTIONS)
        counts = self.class_counts()
        if absent := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            problems.append(f"Classes with no objects: {first_few(absent)}.")
        return problems

    def class_counts(self) -> list[int]:
        """Count each class's objects that training uses."""
        return np.bincount(self.labels[self.trained_on], minlength=len(self.classes)).tolist()

    def most_objects(self) -> int:
        """Count the objects in the most crowded image."""
        return int(np.diff(self._starts).max())

    def count_empty_images(self) -> int:
        """Count the images with no object that training uses."""
        return len(self) - len(np.unique(self._image_of[self.trained_on]))

    def count_shared_images(self, other: "DetectionDataset") -> int:
        """Count the images that `other` has too, under any name."""
        return int(np.isin(self.identities(), other.identities()).sum())

    def identities(self) -> np.ndarray:
        """Return a uint64 for each image that follows from its file's contents alone."""
        if self._identities is None:
            self._identities = np.array(map_files(identity, list(self.files)), np.uint64)
        return self._identities

    def check_headers(self) -> None:
        """Raise if a file is no image, or not of its annotated size, without decoding any."""
        for index in np.flatnonzero(self._suspect).tolist():
            self._check_size(index, read_header(self.files[index]).upright_size)

    def fingerprint(self, version: int = 2) -> str:
        """Return the split's name, and a hash of its images and labels that is the same anywhere.

        Version 1, which earlier runs hold, covers only the sizes and the boxes.
        """
        name = self.name
        if self.part != "whole":  # Stored runs spell a part of an undivided data set this way.
            name = name.replace("of the images", "of all")
        if version == 1:
            return f"{name} ({self._version_1_digest})"
        flags = np.array([self.crowd, self.difficult, self.ignored])
        arrays = self.identities(), self.sizes, self._starts, self.boxes, self.labels, flags
        masks = np.frombuffer(self._segmentations.buffer, np.uint8)
        return f"{name} ({_digest(self.classes, *arrays, masks, np.array([self._upright]))})"

    def _check_size(self, index: int, actual: Size) -> None:
        if (labelled := self.size(index)) != actual:
            raise UserError(
                f"{self.files[index]} is {actual[0]}×{actual[1]} pixels, but its annotation says "
                f"{labelled[0]}×{labelled[1]}. Was it resized after it was labelled?"
            )

    def _left_out(self) -> list[str]:
        flags = {"iscrowd": self.crowd, "ignore": self.ignored, "difficult": self.difficult}
        marked = [f"{rows.sum():,} marked {name}" for name, rows in flags.items() if rows.any()]
        lines = [f"Objects left out of training: {', '.join(marked)}."] if marked else []
        if self._empty.any():
            lines.append(
                f"Boxes with no area inside their image, left out of training: "
                f"{self._empty.sum():,}, in {self._first_files(self._empty)}."
            )
        return lines

    def _in_fractions(self) -> bool:
        return bool(self.trained_on.any() and np.abs(self.boxes).max() <= 2)

    def _first_files(self, objects: np.ndarray) -> str:
        return first_few([Path(self.files[i]).name for i in np.unique(self._image_of[objects])])


def _clip(boxes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes within images of `sizes`, and which of them have no area there."""
    clipped = boxes.clip(0, np.tile(sizes, 2)).astype(np.float32)
    return clipped, (clipped[:, 2:] - clipped[:, :2]).min(axis=1) <= 0


def _digest(classes: list[str], *arrays: np.ndarray) -> str:
    digest = hashlib.sha256(ascii(classes).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).ravel().data)
    return digest.hexdigest()[:16]


def _version_1_digest(split: Split) -> str:
    """Hash the annotations as they are written, before any rule has corrected them."""
    sizes = np.array([i.stated_size or i.size(upright=True) for i in split.images], np.int64)
    counts = np.array([len(image.objects) for image in split.images], np.int64)
    objects = [found for image in split.images for found in image.objects]
    boxes = np.array([o.written_box or o.box for o in objects], np.float64).reshape(-1, 4)
    labels = np.array([found.label for found in objects], np.int64)
    marked = np.array([o.crowd or o.painted or o.difficult for o in objects], bool)
    _, empty = _clip(boxes, sizes.reshape(-1, 2).repeat(counts, axis=0))
    return _digest(split.classes, sizes, np.cumsum([0, *counts]), boxes, labels, ~(empty | marked))
