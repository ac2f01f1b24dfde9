"""Recognising a data set's layout on disk, and choosing among its splits."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from unihead_models.data.coco import read_coco
from unihead_models.data.dataset import DetectionDataset
from unihead_models.data.images import (
    IMAGE_SUFFIXES,
    FileFinder,
    list_files,
    sounds_like_images,
    subfolders,
)
from unihead_models.data.records import Split
from unihead_models.data.voc import VocPart, VocReader
from unihead_models.errors import UserError
from unihead_models.files import no_garbage_collection

WHOLE = "all"  # The one split of a data set that names none.
REST = "four fifths of "  # Begins the name of what is left of a split after holding out.
_VALIDATION_NAMES = ("val", "valid", "validation")
_COCO_FILE = re.compile(r"(?:instances|image_info)_(.+)\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Layout:
    """A data set that was found on disk. Its annotations are read when a split is loaded."""

    path: Path
    kind: str
    splits: dict[str, Callable[[], Split]]

    def __str__(self) -> str:
        found = "no splits" if list(self.splits) == [WHOLE] else f"splits {', '.join(self.splits)}"
        return f"{self.kind} in {self.path}, with {found}"

    def resolve(self, split: str) -> str | None:
        """Return the data set's own name for `split`: "val" finds "val2017" or "valid"."""
        if split in self.splits:
            return split
        spellings = _VALIDATION_NAMES if split in _VALIDATION_NAMES else (re.escape(split),)
        for ending in (r"[_-]?\d*", r"([^a-z].*)"):
            pattern = re.compile(f"({'|'.join(spellings)}){ending}", re.IGNORECASE)
            matches = [name for name in self.splits if pattern.fullmatch(name)]
            if len(matches) > 1:
                raise UserError(f"The split {split!r} could be {' or '.join(matches)}. Name one.")
            if matches:
                return matches[0]
        return None

    @no_garbage_collection()
    def load(self, split: str) -> DetectionDataset:
        """Open a split. A missing "train" or "val" is that side of the held-out fifth."""
        if name := self.resolve(split):
            return DetectionDataset(self.splits[name](), name)
        if split != "train" and split not in _VALIDATION_NAMES:
            raise self._no_such(split)
        train, val = self.load_for_training()
        return train if split == "train" else val

    @no_garbage_collection()
    def load_for_training(
        self, train_split: str | None = None, val_split: str | None = None
    ) -> tuple[DetectionDataset, DetectionDataset]:
        """Open the training and validation sets, holding out a fifth if there is no second one."""
        for split in (train_split, val_split):
            if split and not self.resolve(split):
                raise self._no_such(split)
        source = self.resolve(train_split or "train") or self.resolve("trainval")
        if not (source := source or self.resolve(WHOLE)):
            raise self._no_such("train")
        if val_split or self.has_val_apart_from(source):
            return self.load(source), self.load(val_split or "val")
        rest, fifth = self.splits[source]().hold_out_fifth()
        return (
            DetectionDataset(rest, REST + source),
            DetectionDataset(fifth, f"a fixed fifth held out of {source}"),
        )

    def has_val_apart_from(self, train: str) -> bool:
        """Tell whether there is a validation split that, by its name, does not overlap `train`."""
        val = self.resolve("val")
        return val not in (None, train) and train != WHOLE and "trainval" not in train.lower()

    def _no_such(self, split: str) -> UserError:
        return UserError(f"There is no split {split!r}. Found {self}.")


def find_layout(path: Path) -> Layout:
    """Find the COCO or Pascal VOC data set in a folder, or in one COCO file."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if path.is_file():
        return _coco_file(path)
    for find in (_coco_splits, _voc_devkit, _voc_folders, _lone_coco_file, _voc_split_folders):
        if layout := find(path):
            if list(layout.splits) == ["default"]:  # CVAT's name for an undivided data set.
                layout.splits[WHOLE] = layout.splits["default"]
            return layout
    raise UserError(
        f"Found no data set in {path}. Expected annotations/instances_<split>.json or "
        "<split>/_annotations.coco.json (COCO), or images with XML files (Pascal VOC)."
    )


def _coco_reader(file: Path, root: Path, split: str) -> Callable[[], Split]:
    # COCO's test-dev is a list of some of test2017's images.
    names = [split, split.replace("-dev", "")]
    names += _VALIDATION_NAMES if split in _VALIDATION_NAMES else ()
    parents = [root, root / "images"]
    folders = [parent / name for name in names for parent in parents]
    inside = subfolders(root)
    folders += [folder for folder in inside if folder.name.lower().startswith(split.lower())]
    return partial(read_coco, file, [*folders, root / "images", file.parent, root], inside)


def _coco_file(file: Path) -> Layout:
    parent = file.absolute().parent
    root = parent.parent if parent.name.lower() == "annotations" else parent
    named = _COCO_FILE.fullmatch(file.name)
    read = _coco_reader(file, root, named[1] if named else file.stem)
    return Layout(file, "COCO", {named[1]: read, WHOLE: read} if named else {WHOLE: read})


def _lone_coco_file(root: Path) -> Layout | None:
    folders = (root, root / "annotations")
    files = [folder / name for folder in folders for name in list_files(folder, (".json",))]
    return _coco_file(files[0]) if len(files) == 1 else None


def _coco_splits(root: Path) -> Layout | None:
    splits = {}
    for name in list_files(root / "annotations", (".json",)):
        if named := _COCO_FILE.fullmatch(name):
            splits[named[1]] = _coco_reader(root / "annotations" / name, root, named[1])
    for folder in subfolders(root):
        if (file := folder / "_annotations.coco.json").is_file():
            splits[folder.name] = partial(read_coco, file, [folder])
    return Layout(root, "COCO", splits) if splits else None


def _voc_layout(root: Path, kind: str, splits: dict[str, Sequence[VocPart]]) -> Layout:
    reader = VocReader(splits)
    return Layout(root, kind, {name: partial(reader.read, name) for name in splits})


def _voc_devkit(root: Path) -> Layout | None:
    kit = root / "VOCdevkit" if (root / "VOCdevkit").is_dir() else root
    years = [folder for folder in subfolders(kit) if re.fullmatch(r"VOC\d{4}", folder.name)]
    if len(years) == 1:
        return _voc_folders(years[0])
    if not {"VOC2007", "VOC2012"} <= {year.name for year in years}:
        return None

    def part(year: str, split: str) -> VocPart:
        folder = kit / year
        split_list = folder / "ImageSets" / "Main" / f"{split}.txt"
        return VocPart(folder / "Annotations", folder / "JPEGImages", split_list)

    splits: dict[str, Sequence[VocPart]] = {
        "train": [part("VOC2007", "trainval"), part("VOC2012", "trainval")]
    }
    if (kit / "VOC2007" / "ImageSets" / "Main" / "test.txt").is_file():
        splits["val"] = splits["test"] = [part("VOC2007", "test")]
    kind = "Pascal VOC 07+12 (train is both years' trainval; val and test are 2007's test)"
    return _voc_layout(root, kind, splits)


def _voc_folders(root: Path) -> Layout | None:
    inside = [root, *subfolders(root)]
    xml_folders = _holding(inside, (".xml",))
    image_folders = _holding(inside, IMAGE_SUFFIXES)
    if root not in xml_folders and len(xml_folders) > 1 and {*xml_folders} <= {*image_folders}:
        folders = {folder.name: [VocPart(folder, folder)] for folder in xml_folders}
        return _voc_layout(root, "Pascal VOC", {**folders})

    if image_folders == [root] and not xml_folders:
        xml_folders = _holding(subfolders(root.resolve().parent), (".xml",))
    elif xml_folders == [root] and not image_folders:
        image_folders = _holding(subfolders(root.resolve().parent), IMAGE_SUFFIXES)
    if not (whole := _best_pair(xml_folders, image_folders)):
        return None
    lists = _split_lists(root / "ImageSets" / "Main")
    listed = {file.stem: [whole._replace(split_list=file)] for file in lists}
    kind = "Pascal VOC"
    if len(xml_folders) > 1:
        kind += f" (of {len(xml_folders)} folders with XML files, only {whole.annotations.name})"
    return _voc_layout(root, kind, {**listed} or {WHOLE: [whole]})


def _voc_split_folders(root: Path) -> Layout | None:
    """Find splits that each keep their images and their XML files in two subfolders."""
    splits: dict[str, Sequence[VocPart]] = {}
    for folder in subfolders(root):
        inside = [folder, *subfolders(folder)]
        if part := _best_pair(_holding(inside, (".xml",)), _holding(inside, IMAGE_SUFFIXES)):
            splits[folder.name] = [part]
    has_train = any(name.lower().startswith("train") for name in splits)
    return _voc_layout(root, "Pascal VOC", splits) if has_train else None


def _best_pair(xml_folders: Sequence[Path], image_folders: Sequence[Path]) -> VocPart | None:
    pairs = [VocPart(xml, images) for xml in xml_folders for images in image_folders]
    return max(pairs, key=_fit) if len(pairs) > 1 else next(iter(pairs), None)


def _holding(folders: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [folder for folder in folders if list_files(folder, suffixes)]


def _fit(part: VocPart) -> tuple[bool, bool, int, bool]:
    """Rank a pairing of folders. Names matter, since masks often share their images' stems."""
    finder = FileFinder(part.images)
    matches = sum(finder.find(file.stem) is not None for file in part.xml_files())
    xml_name, images_name = part.annotations.name.lower(), part.images.name.lower()
    return (
        (xml_name, images_name) == ("annotations", "jpegimages"),
        part.annotations == part.images and matches > 0,
        matches,
        sounds_like_images(part.images),
    )


def _split_lists(folder: Path) -> list[Path]:
    """Return the lists of images, without VOC's lists for each class, such as cat_train.txt."""
    names = list_files(folder, (".txt",))
    return [folder / n for n in names if "_" not in n or n.rpartition("_")[2] not in names]
