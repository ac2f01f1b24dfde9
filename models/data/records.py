"""What the readers of each format return, and the rules for values that they share."""

import math
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from unihead_models.data.contrast import PixelRange
from unihead_models.data.images import Header

Id = int | float | str
Box = tuple[float, float, float, float]  # xyxy pixels
Size = tuple[int, int]  # width, height


class LabelledObject(NamedTuple):
    """One object, as its annotation gives it."""

    box: Box
    label: int
    crowd: bool = False
    difficult: bool = False
    ignored: bool = False
    area: float = math.nan
    segmentation: Any = None
    painted: bool = False  # a mask that its file calls a crowd, though it is none
    written_box: Box | None = None  # the file's numbers, where they are not `box`

    def rotated(self, degrees: Any) -> "LabelledObject":
        """Return the object in the upright box around its own, turned about its centre."""
        angle = math.radians(optional_number(degrees))
        if not angle:
            return self
        x0, y0, x1, y1 = self.box
        cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
        width, height = x1 - x0, y1 - y0
        dx, dy = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
        x, y = (x0 + x1) / 2, (y0 + y1) / 2
        box = (x - dx, y - dy, x + dx, y + dy) if min(width, height) > 0 else self.box
        return self._replace(box=box, written_box=self.box)

    def scaled(self, x: float, y: float) -> "LabelledObject":
        """Return the object with its box and any polygons multiplied along each axis."""
        x0, y0, x1, y1 = self.box
        outlines = self.segmentation and [
            (np.array(outline, np.float64).reshape(-1, 2) * (x, y)).ravel().tolist()
            for outline in self.segmentation
        ]
        return self._replace(box=(x0 * x, y0 * y, x1 * x, y1 * y), segmentation=outlines)


class LabelledImage(NamedTuple):
    """One image file and its objects."""

    file: str
    name: str  # as the annotations spell it
    id: Id
    stated_size: Size | None
    objects: list[LabelledObject]
    header: Header | None = None  # None until it is read, or if it cannot be

    def fits_its_file(self) -> bool:
        """Tell whether the file is an image of the annotated size, one way up or the other."""
        header = self.header
        return bool(header and self.stated_size in (None, header.stored_size, header.upright_size))

    def size(self, upright: bool) -> Size:
        """Return the size in an orientation, or the annotated one if the file is of another."""
        if self.header and self.fits_its_file():
            return self.header.upright_size if upright else self.header.stored_size
        assert self.stated_size
        return self.stated_size


@dataclass(frozen=True)
class Split:
    """The annotations of a set of images."""

    format: Literal["COCO", "VOC", "YOLO"]
    classes: list[str]
    categories: list[tuple[Id, int]]  # a category's id in results files, and its label
    images: list[LabelledImage]
    notes: tuple[str, ...] = ()  # on files that the reader passed over, or rules that it applied
    from_label_studio: bool = False
    in_fractions: bool = False  # whether coordinates are still fractions of each image's size
    upright: bool = True  # whether EXIF rotations are applied
    pixel_range: PixelRange | None = None


def id_key(value: Id) -> str:
    """Return one spelling for an id, so that 7, 7.0 and "7" are the same."""
    if type(value) is int:
        return str(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if not isinstance(value, int | str):
        raise ValueError(f"{value!r} is not an id")
    return str(value).strip()


def class_name(value: Any) -> str:
    """Return one spelling for a name, whatever its padding and however its accents are stored."""
    if isinstance(value, list | dict):
        raise ValueError(f"its name is {value!r}, which is not text")
    name = "" if value is None else unicodedata.normalize("NFC", str(value)).strip()
    if not name:
        raise ValueError("it has no name")
    return name


def number(value: Any, name: str) -> float:
    """Return a finite number, which the file may hold as text."""
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < 1e15:  # Also false for NaN.
        raise ValueError(f"its {name} is {value!r}, which is not a usable number")
    return result


def optional_number(value: Any) -> float:
    """Return the number in a field that may be left out, or 0 if it holds none."""
    with suppress(ValueError):
        return number(value, "") if value else 0
    return 0


def flag(value: Any, name: str) -> bool:
    """Return a yes-or-no field, which is off when it is absent."""
    if not value:
        return False
    word = str(value).strip().lower()
    if word in ("", "false", "no", "unspecified"):
        return False
    return word in ("true", "yes") or number(value, name) != 0


def stated_size(width: Any, height: Any) -> Size | None:
    """Return an annotation's image size, or None where the tool left it out or wrote zeros."""
    size = round(optional_number(width)), round(optional_number(height))
    return size if min(size) > 0 else None
