"""The reader of YOLO labels: one text file for each image, in fractions of its size."""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from unihead_models.common.files import read_lines
from unihead_models.data.folders import FileFinder, list_files, subfolders
from unihead_models.data.images import IMAGE_SUFFIXES
from unihead_models.data.options import DataOptions
from unihead_models.data.records import Id, LabelledImage, LabelledObject, Split, number
from unihead_models.data.yolo_yaml import Description
from unihead_models.errors import UserError

_MAX_LABEL_BYTES, _MAX_LIST_BYTES = 64 << 20, 256 << 20
_MAX_SIDE = 2  # times the image's. A larger object must be in pixels.


class _Image(NamedTuple):
    file: Path
    labels: Path  # the folder of its label file


def yolo_readers(description: Description) -> dict[str, Callable[[DataOptions], Split]]:
    """Return a reader for each split. Roboflow lists all three, whichever it exported."""
    return {
        name: partial(_read, description, name)
        for name, entries in description.splits.items()
        if name == "train" or not description.from_roboflow or any(map(description.locate, entries))
    }


def _read(description: Description, split: str, options: DataOptions) -> Split:
    classes = list(dict.fromkeys(description.names.values()))
    position = {name: label for label, name in enumerate(classes)}
    label_of = {own: position[name] for own, name in description.names.items()}
    found: set[_Image] = set()
    whole_folders: set[Path] = set()  # of labels, each of which must have its image
    for entry in description.splits[split]:
        place, labels = _place(description, split, entry, options.images)
        if place.is_dir():
            found.update(_in_folder(place, labels))
            whole_folders.add(labels)
        else:
            found.update(_listed(place, options.images or description.root))

    finder = cache(partial(FileFinder, suffixes=(".txt",)))
    top = os.path.commonpath([image.file.parent for image in found] or [Path()])
    images, unlabelled = [], []
    owners: dict[str, Path] = {}
    for file, labels in sorted(found):
        objects = []
        if text := finder(labels).find(f"{file.stem}.txt"):
            if owners.setdefault(text, file) != file:
                raise UserError(f"{text} could label {owners[text]} or {file}. Move one away.")
            objects = _objects(Path(text), label_of, description.keypoint_values)
        else:
            unlabelled.append(file)
        name = file.relative_to(top)
        identity = name.with_suffix("").as_posix()
        images.append(LabelledImage(str(file), name.as_posix(), identity, None, objects))
    for folder in whole_folders:
        _check_all_have_images(folder, owners)
    notes = []
    if unlabelled:
        example = f"{len(unlabelled):,}, such as {unlabelled[0].name}"
        notes.append(f"Images with no label file, read as empty: {example}.")
    categories: list[tuple[Id, int]] = list(label_of.items())
    return Split("YOLO", classes, categories, images, tuple(notes), in_fractions=True)


def _place(
    description: Description, split: str, entry: str, given: Path | None
) -> tuple[Path, Path]:
    """Return an entry's folder or list of images, and for a folder, that of its labels."""
    parts = [part for part in PureWindowsPath(entry).parts if part != ".."]
    if place := description.locate(entry, given and given.absolute()):
        place = Path(os.path.abspath(place))  # noqa: PTH100
        labels = _labels_folder(place)
        if not given or labels != place or list_files(place, (".txt",)):
            return place, labels
    elif given:
        own = subfolders(given.absolute(), split, *({part.lower() for part in parts} - {"images"}))
        place = own[0] if len(own) == 1 else None
    if not place:
        advice = "" if given else " (if the images are elsewhere, pass --images DIR)"
        raise UserError(
            f"{description.file}: {split} is {entry}, which is not in "
            f"{given or description.root}{advice}."
        )
    return place, _labels_folder(description.root.joinpath(*parts))  # Only the images have moved.


def _labels_folder(images: Path) -> Path:
    """Replace the last `images` in a path by `labels`. Failing that, labels lie by the images."""
    for folder in (images, *images.parents):
        if folder.name.lower() == "images":
            siblings = subfolders(folder.parent, "labels")
            return siblings[0] / images.relative_to(folder) if siblings else images
    return images


def _in_folder(folder: Path, labels: Path) -> Iterator[_Image]:
    inner_labels = cache(_labels_folder)
    for name in list_files(folder, IMAGE_SUFFIXES, nested=True):
        file = folder / name
        is_above_images = "images" in name.lower().split("/")
        own = inner_labels(file.parent) if is_above_images else (labels / name).parent
        yield _Image(file, own)


def _listed(listing: Path, root: Path) -> Iterator[_Image]:
    if listing.suffix.lower() != ".txt":
        raise UserError(f"{listing} is neither a folder nor a .txt list of images.")
    beside, above = (FileFinder(f.absolute(), IMAGE_SUFFIXES) for f in (listing.parent, root))
    labels = cache(_labels_folder)
    for line_number, line in enumerate(read_lines(listing, _MAX_LIST_BYTES), start=1):
        if line and not line.startswith("#"):
            if not (found := beside.find(line) or above.find(line)):
                raise UserError(f"{listing}, line {line_number}: {above.lack(line)}.")
            file = Path(os.path.abspath(found))  # noqa: PTH100
            yield _Image(file, labels(file.parent))


def _check_all_have_images(folder: Path, owners: dict[str, Path]) -> None:
    for file in (folder / name for name in list_files(folder, (".txt",), nested=True)):
        if str(file) not in owners:
            words = " ".join(read_lines(file, _MAX_LIST_BYTES)[:1]).split()
            if len(words) >= 5 and words[0].isdecimal():  # Not classes.txt, or a note.
                raise UserError(f"{file} labels an image, {file.stem}.*, that is missing.")


def _objects(file: Path, label_of: dict[int, int], keypoint_values: int) -> list[LabelledObject]:
    objects = []
    for line_number, line in enumerate(read_lines(file, _MAX_LABEL_BYTES), start=1):
        try:
            if words := line.partition("#")[0].split():
                objects.append(_object(words, label_of, keypoint_values))
        except ValueError as error:
            raise UserError(f"{file}, line {line_number}: {error}.") from error
    return objects


def _object(words: list[str], label_of: dict[int, int], keypoint_values: int) -> LabelledObject:
    own = number(words[0], "class")
    if not own.is_integer() or int(own) not in label_of:
        raise ValueError(f"its class is {words[0]}, and `names` has no such number")
    values = [number(word, "coordinate") for word in words[1:]]
    polygon = None
    if len(values) in (4, 4 + keypoint_values):
        x, y, width, height = values[:4]
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:
        xs, ys, polygon = values[::2], values[1::2], [values]
        box = min(xs), min(ys), max(xs), max(ys)
    else:
        raise ValueError(
            f"it has {len(values)} numbers after its class. A box has 4, and a polygon has 3 or "
            "more pairs"
        )
    if max(box[2] - box[0], box[3] - box[1]) > _MAX_SIDE:
        raise ValueError("its numbers must be fractions of the image's size, and look like pixels")
    return LabelledObject(box, label_of[int(own)], segmentation=polygon)
