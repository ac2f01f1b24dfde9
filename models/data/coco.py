"""The reader of COCO annotation files."""

import math
import re
from collections.abc import Callable
from itertools import repeat
from pathlib import Path, PureWindowsPath
from typing import Any

from unihead_models.common.files import read_json
from unihead_models.data.options import DataOptions
from unihead_models.data.places import Places
from unihead_models.data.records import (
    Box,
    Id,
    LabelledImage,
    LabelledObject,
    Split,
    class_name,
    flag,
    id_key,
    number,
    optional_number,
    stated_size,
)
from unihead_models.errors import UserError

Entry = dict[str, Any]

_MAX_TRIED_BYTES = 16 << 20  # A larger file is not worth parsing twice.
_DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]  # CVAT exports through Datumaro.


def may_be_coco(file: Path) -> bool:
    """Tell whether a JSON file is anything but plainly of another kind."""
    try:
        return file.stat().st_size > _MAX_TRIED_BYTES or _is_coco(read_json(file))
    except UserError:
        return True


def read_coco(file: Path, places: Places, options: DataOptions) -> Split:
    """Read `file`, whose images are in one of the `places`."""
    document = read_json(file)
    if not _is_coco(document):
        raise UserError(f'{file} is not a COCO data set: it needs "images" and "categories".')
    classes, categories = _read_categories(file, document["categories"])
    images = _read_images(file, document["images"], places, options.images)
    notes = []
    if repeats := len(images) - len({image.file for image in images.values()}):
        notes.append(f"Entries that repeat an image, each with objects of its own: {repeats:,}.")
    label_of = {id_key(category): label for category, label in categories}
    entries = document.get("annotations") or []
    painted = 0 if options.keep_crowds else _count_painted_masks(entries, document.get("licenses"))
    if painted:
        notes.append(
            f"Painted masks that CVAT or Datumaro marked as crowds, read as ordinary objects: "
            f"{painted:,} (see --keep-crowds)."
        )
    if "annotations" not in document:
        notes.append(f'{file.name} has no "annotations", so its images have no objects.')
    used = _add_objects(file, entries, images, label_of, masks_are_painted=bool(painted))
    # Where categories share a name, results files get the id that the objects use.
    categories.sort(key=lambda category: id_key(category[0]) not in used)
    # By file, so that the order depends neither on the ids nor on how they are listed.
    ordered = sorted(images.values(), key=lambda image: image.file)
    label_studio = _field(document.get("info"), "contributor") == "Label Studio"
    return Split("COCO", classes, categories, ordered, tuple(notes), label_studio)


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


def read_box(bbox: Any) -> Box:
    """Turn COCO's corner and size into two corners."""
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"its bbox is {bbox!r}, not [x, y, width, height]")
    x, y, width, height = map(number, bbox, repeat("bbox"))
    return x, y, x + width, y + height


def _is_coco(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "categories"} <= document.keys()


def _field(entry: Any, name: str) -> Any:
    return entry.get(name) if isinstance(entry, dict) else None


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


def _read_images(
    file: Path, entries: Any, places: Places, given: Path | None
) -> dict[str, LabelledImage]:
    names: list[str] = []
    for_each_entry(file, "images", entries, lambda entry: names.append(str(entry["file_name"])))
    finder = places.finder(names, given)
    images: dict[str, LabelledImage] = {}
    name_of: dict[str, str] = {}

    def read(entry: Entry) -> None:
        key, name = id_key(entry["id"]), str(entry["file_name"])
        if not (path := finder.find(name)):
            raise ValueError(finder.lack(name))
        # The finder forgives much, so a missing image could pass for another.
        other = name_of.setdefault(path, name)
        if other != name and PureWindowsPath(other).parts != PureWindowsPath(name).parts:
            raise ValueError(f"{other} and {name} would both be read from {path}")
        if key in images:
            raise ValueError(f"the image {images[key].file} has the same id")
        size = stated_size(entry.get("width"), entry.get("height"))
        images[key] = LabelledImage(path, name, entry["id"], size, [])

    for_each_entry(file, "images", entries, read)
    return images


def _count_painted_masks(entries: Any, licenses: Any) -> int:
    """Count the run-length masks, if the file is from a tool that calls every one a crowd."""
    if not isinstance(entries, list):
        return 0
    if licenses != _DATUMARO_LICENSES and any(_field(e, "attributes") is None for e in entries):
        return 0
    masks = [entry for entry in entries if isinstance(_field(entry, "segmentation"), dict)]
    return len(masks) if all(optional_number(mask.get("iscrowd")) for mask in masks) else 0


def _add_objects(
    file: Path,
    entries: Any,
    images: dict[str, LabelledImage],
    label_of: dict[str, int],
    masks_are_painted: bool,
) -> set[str]:
    """Give each image its objects, and return the category ids in use."""
    used = set()

    def read(entry: Entry) -> None:
        area, segmentation = optional_number(entry.get("area")), entry.get("segmentation")
        run_lengths = isinstance(segmentation, dict)
        painted = masks_are_painted and run_lengths
        found = LabelledObject(
            box=read_box(entry["bbox"]),
            label=look_up(entry, "category_id", label_of),
            crowd=flag(entry.get("iscrowd"), "iscrowd") and not painted,
            ignored=flag(entry.get("ignore"), "ignore"),
            area=area if area > 0 else math.nan,  # Some tools write 0 or -1 for "unknown".
            segmentation=segmentation if segmentation and segmentation != [[]] else None,
            painted=painted,
        )
        # An ellipse becomes a mask that is already turned, and keeps its attribute.
        if "attributes" in entry and not run_lengths:
            found = found.rotated(_field(entry["attributes"], "rotation"))
        look_up(entry, "image_id", images).objects.append(found)
        used.add(entry["category_id"])

    for_each_entry(file, "annotations", entries, read)
    return set(map(id_key, used))
