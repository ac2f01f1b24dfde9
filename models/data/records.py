"""What the COCO and VOC readers return, and the rules for values that they share."""

import hashlib
import math
import unicodedata
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from unihead_models.errors import UserError

Id = int | float | str


class LabelledObject(NamedTuple):
    """One object, as its annotation gives it."""

    box: tuple[float, float, float, float]  # xyxy pixels
    label: int
    crowd: bool = False
    difficult: bool = False
    area: float = math.nan
    segmentation: Any = None


class LabelledImage(NamedTuple):
    """One image file and its objects."""

    file: str
    id: Id
    size: tuple[int, int]  # width, height
    objects: list[LabelledObject]


@dataclass(frozen=True)
class Split:
    """The annotations of a set of images."""

    format: Literal["COCO", "VOC"]
    classes: list[str]
    categories: list[tuple[Id, int]]  # a category's id in results files, and its label
    images: list[LabelledImage]
    notes: tuple[str, ...] = ()  # on files that the reader passed over, or had to guess at

    def hold_out_fifth(self) -> tuple["Split", "Split"]:
        """Divide the images four to one, by a hash of their names that is the same anywhere."""
        if len(self.images) < 2:
            raise UserError("Holding out images for validation takes at least two images.")
        hashes = [
            hashlib.sha256(ascii(PurePath(image.file).stem).encode()).digest()
            for image in self.images
        ]
        order = sorted(range(len(hashes)), key=hashes.__getitem__)
        count = max(1, round(len(order) / 5))
        rest, fifth = ([self.images[i] for i in sorted(p)] for p in (order[count:], order[:count]))
        return replace(self, images=rest), replace(self, images=fifth)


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


def flag(value: Any, name: str) -> bool:
    """Return a yes-or-no field, which is off when it is absent."""
    if not value:
        return False
    word = str(value).strip().lower()
    if word in ("", "false", "no", "unspecified"):
        return False
    return word in ("true", "yes") or number(value, name) != 0


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return an annotation's image size, or None where the tool left it out or wrote zeros."""
    size = round(number(width or 0, "width")), round(number(height or 0, "height"))
    return size if min(size) > 0 else None
