"""The reader of Pascal VOC annotations: one XML file for each image."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from unihead_models.data.images import IMAGE_SUFFIXES, FileFinder, image_size, list_files
from unihead_models.data.records import (
    Id,
    LabelledImage,
    LabelledObject,
    Split,
    class_name,
    flag,
    number,
    stated_size,
)
from unihead_models.errors import UserError
from unihead_models.files import read_bytes

MAX_XML_BYTES = 16 << 20
MAX_LIST_BYTES = 256 << 20


class VocPart(NamedTuple):
    """A folder of XML files with its folder of images, whole or as a split list selects."""

    annotations: Path
    images: Path
    split_list: Path | None = None

    def xml_files(self) -> list[Path]:
        """Return the part's annotation files."""
        if self.split_list is None:
            return [self.annotations / name for name in list_files(self.annotations, (".xml",))]
        try:
            lines = read_bytes(self.split_list, MAX_LIST_BYTES).decode("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise UserError(f"{self.split_list} is not UTF-8 text. Save it as UTF-8.") from error
        finder = FileFinder(self.annotations, (".xml",))
        files = set()
        for line, name in enumerate(map(str.strip, lines), start=1):
            if not name:
                continue
            # Some tools list the image's file name instead of its stem.
            file = finder.find(name)
            if file is None and name.lower().endswith(IMAGE_SUFFIXES):
                file = finder.find(name.rpartition(".")[0])
            if file is None:
                raise UserError(
                    f"{self.split_list}, line {line}: {name}.xml is not in {self.annotations}."
                )
            files.add(Path(file))
        return sorted(files)


class _Annotation(NamedTuple):
    filename: str
    size: tuple[int, int] | None
    objects: list[tuple[str, LabelledObject]]  # with class names, since labels come later


class VocReader:
    """Reads the splits of one data set, with one class list for them all."""

    def __init__(self, splits: dict[str, Sequence[VocPart]]) -> None:
        self._splits = splits
        self._parsed: dict[Path, _Annotation] = {}

    def read(self, split: str) -> Split:
        """Read one of the splits."""
        label_of = {name: label for label, name in enumerate(self._classes)}
        images: list[LabelledImage] = []
        notes = []
        for part in self._splits[split]:
            images += self._read_part(part, label_of)
            if part.split_list is None:
                labelled = {Path(image.file).name for image in images}
                if rest := sorted(set(list_files(part.images, IMAGE_SUFFIXES)) - labelled):
                    notes.append(
                        f"Images with no XML file, left out: {len(rest):,}, such as {rest[0]}."
                    )
        categories: list[tuple[Id, int]] = [(label + 1, label) for label in label_of.values()]
        return Split("VOC", self._classes, categories, images, tuple(notes))

    def _read_part(self, part: VocPart, label_of: dict[str, int]) -> Iterator[LabelledImage]:
        images, annotations = FileFinder(part.images), FileFinder(part.annotations, (".xml",))
        for file in part.xml_files():
            filename, size, named = self._parse(file)
            # `filename` goes stale when files are renamed or copied. So it is only a second
            # choice, and never for an image that has an annotation of its own.
            stem = filename.rpartition(".")[0]
            # If it agrees with the XML file's own name, it tells a.png from a.jpg.
            path = (images.find(filename) if stem == file.stem else None) or images.find(file.stem)
            if path is None and not annotations.find(stem):
                path = images.find(filename)
            if path is None:
                raise UserError(f"{file}: its image, {file.stem}.*, is not in {part.images}.")
            objects = [found._replace(label=label_of[name]) for name, found in named]
            yield LabelledImage(path, file.stem, size or image_size(path), objects)

    @cached_property
    def _classes(self) -> list[str]:
        names: set[str] = set()
        # A broken file is reported when its own split is read, and does not block the others.
        for part in {part for parts in self._splits.values() for part in parts}:
            with suppress(UserError):
                for file in part.xml_files():
                    with suppress(UserError):
                        names.update(name for name, _ in self._parse(file).objects)
        return sorted(names)

    def _parse(self, file: Path) -> _Annotation:
        if file not in self._parsed:
            self._parsed[file] = _parse_annotation(file)
        return self._parsed[file]


class _TreeWithoutEntities(ElementTree.TreeBuilder):
    def doctype(self, name: str, pubid: str | None, system: str | None) -> None:
        raise ValueError("it has a DOCTYPE, which is refused because entities can expand hugely")


def _parse_annotation(file: Path) -> _Annotation:
    contents = read_bytes(file, MAX_XML_BYTES)
    try:
        parser = ElementTree.XMLParser(target=_TreeWithoutEntities())
        root = ElementTree.fromstring(contents, parser)
        if root.tag.lower() != "annotation":
            raise ValueError(f"its outermost element is <{root.tag}>, not <annotation>")
        size = stated_size(_text(root, "size/width"), _text(root, "size/height"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise UserError(f"{file} is not valid Pascal VOC XML: {error}.") from error
    objects = []
    for position, element in enumerate(root.findall("object"), start=1):
        try:
            objects.append(_parse_object(element))
        except ValueError as error:
            raise UserError(f"{file}: object {position}: {error}.") from error
    return _Annotation(_text(root, "filename"), size, objects)


def _parse_object(element: ElementTree.Element) -> tuple[str, LabelledObject]:
    """Only direct children are read, since a `part` has a name and a box of its own."""
    name, box = class_name(element.findtext("name")), element.find("bndbox")
    if box is None:
        raise ValueError("it has no <bndbox>")
    x0, y0, x1, y1 = (number(_text(box, tag), tag) for tag in ("xmin", "ymin", "xmax", "ymax"))
    difficult = flag(_text(element, "difficult"), "difficult")
    return name, LabelledObject((x0, y0, x1, y1), label=-1, difficult=difficult)


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()
