"""The reader of Pascal VOC annotations: one XML file for each image."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from unihead_models.common.files import read_lines
from unihead_models.data.folders import FileFinder, list_files, subfolders
from unihead_models.data.images import IMAGE_SUFFIXES
from unihead_models.data.options import DataOptions
from unihead_models.data.places import SPLIT_NAME, Places
from unihead_models.data.records import Id, LabelledImage, Split
from unihead_models.data.voc_xml import Annotation, may_be_voc, read_annotation
from unihead_models.errors import UserError

MAX_LIST_BYTES = 256 << 20

_PRESENCE = re.compile(r"\s+(-1|0|1)$")  # ends each line of a class's list
_NO_OBJECTS = Annotation("", None, [], from_label_studio=False)


class VocPart(NamedTuple):
    """A folder of XML files with its images, whole or as split lists select."""

    annotations: Path
    places: Places
    lists: tuple[Path, ...] = ()


Splits = Mapping[str, Sequence[VocPart]]


class _Entry(NamedTuple):
    name: str  # within the folder of XML files, with no suffix
    xml: Path | None
    origin: str  # for messages


def holds_voc(folder: Path) -> bool:
    """Tell whether a folder has VOC's XML files."""
    return any(may_be_voc(folder / name) for name in _xml_names(folder))


def split_lists(root: Path) -> dict[str, tuple[Path, ...]]:
    """Return each split's lists of images, from ImageSets/Main.

    The lists for each class, such as cat_train.txt, count only where there are no others. VoTT
    writes only those.
    """
    folders = [main for sets in subfolders(root, "imagesets") for main in subfolders(sets, "main")]
    files = [folder / name for folder in folders for name in list_files(folder, (".txt",))]
    if plain := {file.stem: (file,) for file in files if not _is_for_a_class(file)}:
        return dict(plain)
    splits: dict[str, tuple[Path, ...]] = {}
    for file in files:
        if SPLIT_NAME.fullmatch(name := file.stem.rpartition("_")[2]) and any(_lines(file)):
            splits[name] = (*splits.get(name, ()), file)
    return splits


def voc_readers(splits: Splits) -> dict[str, Callable[[DataOptions], Split]]:
    """Return a reader for each split."""
    reader = _VocReader(splits)
    return {name: partial(reader.read, name) for name in splits}


class _VocReader:
    """Reads the splits of one data set, with one class list for them all."""

    def __init__(self, splits: Splits) -> None:
        self._splits = splits
        self._parsed: dict[Path, Annotation] = {}

    def read(self, split: str, options: DataOptions) -> Split:
        """Read one of the splits."""
        label_of = {name: label for label, name in enumerate(self._classes)}
        images: list[LabelledImage] = []
        owners: dict[str, _Entry] = {}
        present: set[str] = set()
        for part in self._splits[split]:
            entries = _entries(part)
            filenames = [self._parse(entry.xml).filename for entry in entries]
            folder, files = _pair(entries, filenames, part.places, options.images)
            for entry, file in zip(entries, files, strict=True):
                if owners.setdefault(file, entry) is not entry:
                    raise UserError(f"{owners[file].origin} and {entry.origin} both label {file}.")
                _, size, named, _ = self._parse(entry.xml)
                objects = [found._replace(label=label_of[name]) for name, found in named]
                images.append(LabelledImage(file, entry.name, entry.name, size, objects))
            if not part.lists:
                present |= {
                    str(folder / n) for n in list_files(folder, IMAGE_SUFFIXES, nested=True)
                }
        unlabelled = {
            "Listed images with no XML file, read as empty": [
                f for f in owners if not owners[f].xml
            ],
            "Images with no XML file in this layout, left out": sorted(present - owners.keys()),
        }
        notes = tuple(
            f"{what}: {len(files):,}, such as {Path(files[0]).name}."
            for what, files in unlabelled.items()
            if files
        )
        label_studio = any(self._parse(entry.xml).from_label_studio for entry in owners.values())
        categories: list[tuple[Id, int]] = [(label + 1, label) for label in label_of.values()]
        return Split("VOC", self._classes, categories, images, notes, label_studio)

    @cached_property
    def _classes(self) -> list[str]:
        names: set[str] = set()
        # A broken file is reported when its own split is read, and does not block the others.
        for part in (part for parts in self._splits.values() for part in parts):
            with suppress(UserError):
                for entry in _entries(part):
                    with suppress(UserError):
                        names.update(name for name, _ in self._parse(entry.xml).objects)
        return sorted(names)

    def _parse(self, file: Path | None) -> Annotation:
        if file and file not in self._parsed:
            self._parsed[file] = read_annotation(file)
        return self._parsed[file] if file else _NO_OBJECTS


def _xml_names(folder: Path) -> list[str]:
    """Elsewhere than in Annotations/, a subfolder may be a backup or another data set."""
    return list_files(folder, (".xml",), nested=folder.name.lower() == "annotations")


def _lines(file: Path) -> list[str]:
    return read_lines(file, MAX_LIST_BYTES)


def _is_for_a_class(file: Path) -> bool:
    return not SPLIT_NAME.fullmatch(file.stem) and all(
        _PRESENCE.search(line) for line in _lines(file) if line
    )


def _entries(part: VocPart) -> list[_Entry]:
    """Return the part's images by name, in the order of their XML files."""
    folder = part.annotations

    def of_file(xml: Path) -> _Entry:
        name = xml.relative_to(folder).as_posix() if xml.is_relative_to(folder) else xml.name
        return _Entry(name.rpartition(".")[0], xml, str(xml))

    if not part.lists:
        return [of_file(folder / name) for name in _xml_names(folder)]
    by_name, by_path = (FileFinder(folder, (".xml",), given) for given in (False, True))
    entries = {}
    for file in part.lists:
        for_a_class = _is_for_a_class(file)
        for number, line in enumerate(_lines(file), start=1):
            name = _PRESENCE.sub("", line) if for_a_class else line
            # Some tools list the image's path instead of its stem.
            stem = name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name
            xml = by_name.find(f"{name}.xml")
            if xml := xml or (by_path.find(f"{stem}.xml") if stem != name else None):
                entries[Path(xml)] = of_file(Path(xml))
            elif name and not name.startswith("#"):
                entries[folder / f"{stem}.xml"] = _Entry(stem, None, f"{file}, line {number}")
    return [entries[key] for key in sorted(entries)]


def _pair(
    entries: list[_Entry], filenames: list[str], places: Places, given: Path | None
) -> tuple[Path, list[str]]:
    """Return the folder of images, and each entry's image."""
    stems = [entry.name for entry in entries]
    # `filename` goes stale when files are renamed or copied. If it agrees with the XML file's own
    # name, it tells a.png from a.jpg. Otherwise it serves only where no image has such a name.
    names = list(map(_with_suffix, stems, filenames))
    finder = places.finder([*names, *stems], given)
    if not any(map(finder.find, [*names, *stems])):
        finder, names = places.finder(filenames, given), filenames
    files = []
    for entry, name in zip(entries, names, strict=True):
        if not (file := finder.find(name) or finder.find(entry.name)):
            raise UserError(f"{entry.origin}: {finder.lack(f'{entry.name}.*')}.")
        files.append(file)
    return finder.folder, files


def _with_suffix(name: str, filename: str) -> str:
    stem, _, suffix = filename.replace("\\", "/").rpartition("/")[2].rpartition(".")
    agrees = stem == name.rpartition("/")[2] and filename.lower().endswith(IMAGE_SUFFIXES)
    return f"{name}.{suffix}" if agrees else name
