"""Recognising a data set's layout on disk. Where two readings are possible, neither is taken."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from unihead_models.data.coco import may_be_coco, read_coco
from unihead_models.data.folders import list_files, subfolders
from unihead_models.data.images import IMAGE_SUFFIXES
from unihead_models.data.options import DataOptions
from unihead_models.data.places import SPLIT_NAME, Places, split_in
from unihead_models.data.splits import WHOLE, Layout
from unihead_models.data.survey import Reader
from unihead_models.data.voc import VocPart, holds_voc, split_lists, voc_readers
from unihead_models.data.yolo import yolo_readers
from unihead_models.data.yolo_yaml import YAML_SUFFIXES, may_be_yolo, read_description
from unihead_models.errors import UserError

_COCO_FILE = re.compile(r"(?:instances|image_info)_(.+)\.json", re.IGNORECASE)


def find_layout(path: Path, options: DataOptions = DataOptions()) -> Layout:  # noqa: B008
    """Find the data set in a folder, a COCO file or a YOLO data.yaml."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_file():
        found = [_yolo_file(path) if path.suffix.lower() in YAML_SUFFIXES else _coco_file(path)]
    else:
        finders = {"coco": _coco, "yolo": _yolo, "voc": _voc}
        wanted = [options.format] if options.format else list(finders)
        found = [layout for format in wanted for layout in finders[format](path)]
        if not found and "voc" in wanted:
            found = _voc_next_door(path)
    if len(found) > 1:
        raise UserError(
            f"The labels could be {found[0]}, or {found[1]}. Choose a kind with --format, or give "
            "--data the JSON or YAML file, or the folder of XML files itself."
        )
    if not found:
        raise UserError(
            f"Found no data set in {path}. Expected annotations/instances_<split>.json or "
            "<split>/_annotations.coco.json (COCO), images with XML files (Pascal VOC), or a "
            "data.yaml that gives `train`, `val` and `names` (YOLO)."
        )
    return replace(found[0], options=options)


def _coco(root: Path) -> list[Layout]:
    folders = (root, *subfolders(root, "annotations"))
    files = [folder / name for folder in folders for name in list_files(folder, (".json",))]
    official = {m[1]: f for f in files if f.parent != root and (m := _COCO_FILE.fullmatch(f.name))}
    roboflow = {f.name: f / "_annotations.coco.json" for f in subfolders(root)}
    fiftyone = {f.name: f / "labels.json" for f in subfolders(root) if SPLIT_NAME.match(f.name)}
    kinds = {"COCO": official, "COCO from Roboflow": roboflow, "COCO from FiftyOne": fiftyone}
    return [
        Layout(root, kind, readers)
        for kind, splits in kinds.items()
        if (readers := {name: _coco_reader(f, name) for name, f in splits.items() if f.is_file()})
    ] or [_coco_file(file) for file in files if may_be_coco(file)]


def _coco_file(file: Path) -> Layout:
    if named := _COCO_FILE.fullmatch(file.name):
        return Layout(file, "COCO", dict.fromkeys((named[1], WHOLE), _coco_reader(file, named[1])))
    return Layout(file, "COCO", {WHOLE: _coco_reader(file, split_in(file.stem))})


def _coco_reader(file: Path, split: str) -> Reader:
    folder = file.absolute().parent
    root = folder.parent if folder.name.lower() == "annotations" else folder
    return partial(read_coco, file, Places(root, folder, split))


def _yolo(root: Path) -> list[Layout]:
    files = [root / name for name in list_files(root, YAML_SUFFIXES)]
    return [_yolo_file(file) for file in files if may_be_yolo(file)]


def _yolo_file(file: Path) -> Layout:
    return Layout(file, "YOLO", yolo_readers(read_description(file)))


def _voc(root: Path) -> list[Layout]:
    kit = (*subfolders(root, "vocdevkit"), root)[0]
    years = {f.name: f for f in subfolders(kit) if re.fullmatch(r"VOC\d{4}", f.name)}
    if {"VOC2007", "VOC2012"} <= years.keys():
        return [_voc_07_12(root, years["VOC2007"], years["VOC2012"])]
    own = _xml_folders(root)
    inner = {f: xml for f in subfolders(root) if len(own) != 1 and (xml := _xml_folders(f))}
    side_by_side = own and all(list_files(folder, IMAGE_SUFFIXES) for folder in own)
    if inner and (side_by_side or any(SPLIT_NAME.match(folder.name) for folder in inner)):
        parts = {f.name: [_voc_part(f, xml, f.name) for xml in inner[f]] for f in inner}
        return [Layout(root, "Pascal VOC", voc_readers(parts))]
    found = [layout for year in years.values() for layout in _voc(year)]
    return found or [_voc_folder(root, _voc_part(root, xml)) for xml in own]


def _voc_next_door(images: Path) -> list[Layout]:
    """For a folder of images alone: a sibling folder that has their XML files, and no images."""
    stems = {Path(name).stem for name in list_files(images, IMAGE_SUFFIXES)}
    return [
        _voc_folder(images, VocPart(xml, Places(images, images)))
        for xml in (subfolders(images.resolve().parent) if stems else ())
        if split_in(xml.name).lower() in ("", split_in(images.resolve().name).lower())
        if stems & {Path(name).stem for name in list_files(xml, (".xml",))}
        if not list_files(xml, IMAGE_SUFFIXES, nested=True) and holds_voc(xml)
    ]


def _voc_07_12(root: Path, old: Path, new: Path) -> Layout:
    def part(year: Path, split: str) -> VocPart:
        lists = (year / "ImageSets" / "Main" / f"{split}.txt",)
        return VocPart(year / "Annotations", Places(year, year, year.name), lists)

    splits = {"train": [part(old, "trainval"), part(new, "trainval")]}
    if "test" in split_lists(old):
        splits["val"] = splits["test"] = [part(old, "test")]
    kind = "Pascal VOC 07+12 (train is both years' trainval; val and test are 2007's test)"
    return Layout(root, kind, voc_readers(splits))


def _voc_folder(root: Path, whole: VocPart) -> Layout:
    splits = {name: [whole._replace(lists=lists)] for name, lists in split_lists(root).items()}
    kind = "Pascal VOC" + (f" ({whole.annotations.name}/)" if whole.annotations != root else "")
    return Layout(root, kind, voc_readers(splits or {WHOLE: [whole]}))


def _voc_part(root: Path, xml: Path, split: str = "") -> VocPart:
    if xml == root and not list_files(root, IMAGE_SUFFIXES, nested=True):  # They are next door.
        return VocPart(xml, Places(xml.resolve().parent, xml.resolve(), split_in(xml.name)))
    return VocPart(xml, Places(root, xml, split))


def _xml_folders(root: Path) -> list[Path]:
    """Return Annotations/, or else the folder itself, or else each subfolder that has XML files."""
    choices = subfolders(root, "annotations"), [root], subfolders(root)
    return next(filter(None, (list(filter(holds_voc, folders)) for folders in choices)), [])
