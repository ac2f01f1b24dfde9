"""The reader of COCO annotation files."""

import math
import re
from collections.abc import Callable, Sequence
from itertools import repeat
from pathlib import Path, PureWindowsPath
from typing import Any

from unihead_models.data.images import FileFinder, image_size, sounds_like_images
from unihead_models.data.records import (
    Id,
    LabelledImage,
    LabelledObject,
    Split,
    class_name,
    flag,
    id_key,
    number,
    stated_size,
)
from unihead_models.errors import UserError
from unihead_models.files import read_json

Entry = dict[str, Any]


def read_coco(file: Path, likely: Sequence[Path], others: Sequence[Path] = ()) -> Split:
    """Read `file`, whose images lie in one of the `likely` folders, or else in one of `others`."""
    document = read_json(file)
    if not isinstance(document, dict) or not {"images", "categories"} <= document.keys():
        raise UserError(f'{file} is not a COCO data set: it needs "images" and "categories".')
    classes, categories = _read_categories(file, document["categories"])
    finder, notes = _choose_folder(document["images"], likely, others)
    images = _read_images(file, document["images"], finder)
    label_of = {id_key(category): label for category, label in categories}
    used = _add_objects(file, document.get("annotations") or [], images, label_of)
    # Where categories share a name, results files get the id that the objects use.
    categories.sort(key=lambda category: id_key(category[0]) not in used)
    # By file, so that the order depends neither on the ids nor on how they are listed.
    ordered = sorted(images.values(), key=lambda image: image.file)
    return Split("COCO", classes, categories, ordered, notes)


def for_each_entry(file: Path, section: str, entries: Any, read: Callable[[Entry], None]) -> None:
    """Call `read` on each entry of a JSON list, and name the entry in whatever goes wrong."""
    if not isinstance(entries, list):
        raise UserError(f"{file}: {section} must be a list.")
    for position, entry in enumerate(entries):
        if not isinstance(entry, dict):
            raise UserError(f"{file}: {section}[{position}] must be a JSON object.")
        try:
            read(entry)
        except (KeyError, ValueError) as error:
            identity = f" (id {entry['id']!r})" if "id" in entry else ""
            reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise UserError(f"{file}: {section}[{position}]{identity}: {reason}.") from error


def look_up(entry: Entry, field: str, table: dict[str, Any]) -> Any:
    """Follow an entry's `image_id` or `category_id`."""
    found = table.get(id_key(entry[field]))
    if found is None:
        kind = field.removesuffix("_id")
        raise ValueError(f"its {field} is {entry[field]!r}, and no {kind} has that id")
    return found


def read_box(bbox: Any) -> tuple[float, float, float, float]:
    """Turn COCO's corner and size into two corners."""
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"its bbox is {bbox!r}, not [x, y, width, height]")
    x, y, width, height = map(number, bbox, repeat("bbox"))
    return x, y, x + width, y + height


def _read_categories(file: Path, entries: Any) -> tuple[list[str], list[tuple[Id, int]]]:
    found: dict[str, tuple[Id, str]] = {}

    def read(entry: Entry) -> None:
        key, name = id_key(entry["id"]), class_name(entry.get("name"))
        if found.setdefault(key, (entry["id"], name))[1] != name:
            raise ValueError(f"the category {found[key][1]!r} has the same id")

    for_each_entry(file, "categories", entries, read)
    ordered = [found[key] for key in sorted(found, key=_natural_order)]
    classes = list(dict.fromkeys(name for _, name in ordered))
    label_of = {name: label for label, name in enumerate(classes)}
    return classes, [(category, label_of[name]) for category, name in ordered]


def _natural_order(key: str) -> list[int | str]:
    """Sort numbers by value, inside text too: "c2" comes before "c10"."""
    parts = re.split(r"(^-?\d{1,99}|\d{1,99})", key)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]


def _read_images(file: Path, entries: Any, finder: FileFinder) -> dict[str, LabelledImage]:
    images: dict[str, LabelledImage] = {}
    name_of: dict[str, str] = {}

    def read(entry: Entry) -> None:
        key, name = id_key(entry["id"]), str(entry["file_name"])
        path = finder.find(name)
        if path is None:
            raise ValueError(f"the image {name} is not in {finder.folder}")
        # The finder drops a folder that is not there, so a missing image could pass for another.
        other = name_of.setdefault(path, name)
        if other != name and PureWindowsPath(other).parent != PureWindowsPath(name).parent:
            raise ValueError(f"{other} and {name} would both be read from {path}")
        if key in images:
            raise ValueError(f"the image {images[key].file} has the same id")
        size = stated_size(entry.get("width"), entry.get("height")) or image_size(path)
        images[key] = LabelledImage(path, entry["id"], size, [])

    for_each_entry(file, "images", entries, read)
    return images


def _choose_folder(
    entries: Any, likely: Sequence[Path], others: Sequence[Path]
) -> tuple[FileFinder, tuple[str, ...]]:
    """Find the folder that holds the first few images, with a note if it is a guess."""
    first = entries[:20] if isinstance(entries, list) else []
    names = [str(entry.get("file_name")) for entry in first if isinstance(entry, dict)]
    finders = [FileFinder(folder) for folder in likely if folder.is_dir()]
    if found := next((finder for finder in finders if any(map(finder.find, names))), None):
        return found, ()

    counts = {f: sum(f.find(name) is not None for name in names) for f in map(FileFinder, others)}
    if not (most := max(counts.values(), default=0)):
        return finders[0], ()
    tied = [finder for finder, count in counts.items() if count == most]
    found, *rivals = sorted(tied, key=lambda finder: not sounds_like_images(finder.folder))
    return found, tuple(
        f"The images are read from {found.folder}, but {rival.folder} has files of the same names."
        for rival in rivals[:1]
    )


def _add_objects(
    file: Path, entries: Any, images: dict[str, LabelledImage], label_of: dict[str, int]
) -> set[str]:
    """Give each image its objects, and return the category ids in use."""
    used = set()

    def read(entry: Entry) -> None:
        area = number(entry.get("area") or 0, "area")
        look_up(entry, "image_id", images).objects.append(
            LabelledObject(
                box=read_box(entry["bbox"]),
                label=look_up(entry, "category_id", label_of),
                crowd=flag(entry.get("iscrowd"), "iscrowd"),
                area=area if area > 0 else math.nan,  # Some tools write 0 or -1 for "unknown".
                segmentation=entry.get("segmentation"),
            )
        )
        used.add(entry["category_id"])

    for_each_entry(file, "annotations", entries, read)
    return set(map(id_key, used))
