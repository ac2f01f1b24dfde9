"""One Pascal VOC XML file."""

from pathlib import Path
from typing import NamedTuple

from lxml import etree

from unihead_models.common.files import read_bytes
from unihead_models.data.records import LabelledObject, Size, class_name, flag, number, stated_size
from unihead_models.errors import UserError

MAX_XML_BYTES = 16 << 20


class Annotation(NamedTuple):
    """What one XML file says."""

    filename: str
    size: Size | None
    objects: list[tuple[str, LabelledObject]]  # with class names, since labels come later
    from_label_studio: bool


def may_be_voc(file: Path) -> bool:
    """Tell whether an XML file is anything but plainly of another kind."""
    try:
        return _is_voc(_parse(file))
    except UserError:
        return True


def read_annotation(file: Path) -> Annotation:
    """Read a file, in the encoding that it declares."""
    root = _parse(file)
    if not _is_voc(root):
        raise _invalid(file, f"its outermost element is <{root.tag}>, not <annotation>")
    objects = []
    for position, element in enumerate(root.findall("object"), start=1):
        try:
            objects.append(_parse_object(element))
        except ValueError as error:
            raise UserError(f"{file}: object {position}: {error}.") from error
    if not objects and root.find(".//bndbox") is not None:
        raise _invalid(file, "its boxes are not in <object> elements directly in <annotation>")
    size = stated_size(_text(root, "size/width"), _text(root, "size/height"))
    label_studio = _text(root, "owner/name") == "Label Studio"
    return Annotation(_text(root, "filename"), size, objects, label_studio)


def _parse(file: Path) -> etree._Element:
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(file, MAX_XML_BYTES), parser)
    except etree.XMLSyntaxError as error:
        raise _invalid(file, error.msg) from error
    if root.getroottree().docinfo.doctype:
        raise _invalid(
            file, "it has a DOCTYPE, which is refused because entities can expand hugely"
        )
    return root


def _is_voc(root: etree._Element) -> bool:
    return root.tag.lower() == "annotation"


def _invalid(file: Path, reason: str) -> UserError:
    return UserError(f"{file} is not valid Pascal VOC XML: {reason.strip().rstrip('.')}.")


def _parse_object(element: etree._Element) -> tuple[str, LabelledObject]:
    """Only direct children are read, since a `part` has a name and a box of its own."""
    name, boxes = class_name(element.findtext("name")), element.findall("bndbox")
    if len(boxes) != 1:
        raise ValueError(f"it has {'more than one' if boxes else 'no'} <bndbox>")
    x0, y0, x1, y1 = (number(_text(boxes[0], tag), tag) for tag in ("xmin", "ymin", "xmax", "ymax"))
    difficult = flag(_text(element, "difficult"), "difficult")
    found = LabelledObject((x0, y0, x1, y1), label=-1, difficult=difficult)
    return name, found.rotated(_text(element, "attributes/attribute[name='rotation']/value"))


def _text(element: etree._Element, path: str) -> str:
    return element.findtext(path, "").strip()
