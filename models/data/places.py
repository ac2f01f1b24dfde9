"""The folders in which a layout puts the images of one set of labels."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from unihead_models.data.folders import IMAGE_FOLDERS, FileFinder, list_files, subfolders
from unihead_models.data.images import IMAGE_SUFFIXES
from unihead_models.errors import UserError

SPLIT_NAME = re.compile(
    r"(?<![a-z])(trainval|train|val|test)(?:id|idation|ing)?(?![a-z])[_-]?(\d*)", re.IGNORECASE
)
# Such folders often hold files of the images' names and sizes.
_NOT_PHOTOS = re.compile(r"mask|seg|label|annot|depth|panoptic|(?<![a-z])gt(?![a-z])", re.I)


def split_in(name: str) -> str:
    """Return the part of a name that is a split's, such as "val2017", or nothing."""
    return match[0] if (match := SPLIT_NAME.search(name)) else ""


class Places(NamedTuple):
    """The places in the folder `root` for the images of the labels in the folder `labels`."""

    root: Path
    labels: Path
    split: str = ""

    def finder(self, names: Sequence[str], given: Path | None) -> FileFinder:
        """Return the finder of the one folder that holds any of `names`, or of the likeliest."""
        choices = [self._named([given]) or [given]] if given else self._choices()
        top, heads = given or self.root, {name.split("/")[0] for name in names if "/" in name}
        if any(folder.name in heads and split_in(folder.name) for folder in subfolders(top)):
            choices.insert(0, [top])  # The names themselves say which split's folder.
        for folders in choices:
            finders = [FileFinder(folder, IMAGE_SUFFIXES, bool(given)) for folder in folders]
            firsts = [(next(filter(None, map(f.find, names)), None), f) for f in finders]
            # "images/a.jpg" is the same file from the top folder and from images/.
            held = list({os.path.realpath(file): f for file, f in firsts[::-1] if file}.values())
            if len(held) > 1:
                both = f"{held[1].folder} or in {held[0].folder}"
                raise UserError(f"The images could be in {both}. Choose with --images DIR.")
            if held:
                return held[0]
        return FileFinder(choices[0][0], IMAGE_SUFFIXES, bool(given))

    def _choices(self) -> list[list[Path]]:
        """Return the folders that the layout names and, if it leaves the name open, the rest."""
        root, labels, split = self
        usual = subfolders(root, "jpegimages") or subfolders(root, *IMAGE_FOLDERS)
        if own := self._named([root, *usual]):
            return [own]
        others = [folder for folder in subfolders(root) if not _NOT_PHOTOS.search(folder.name)]
        named = [*usual, root, *({labels} & {*others})]
        if any(f.name != "data" or list_files(f, IMAGE_SUFFIXES) for f in usual):
            return [named]
        if split:
            unnamed = [f for f in others if labels == root and not split_in(f.name)]
            others = [f for f in others if f.name.lower().startswith(split.lower())] or unnamed
        return [named, [labels, *(f for f in others if not list_files(f, (".xml", ".json")))]]

    def _named(self, parents: list[Path]) -> list[Path]:
        """Return the subfolders with the split's name, or else with another spelling of it."""
        folders = [folder for parent in parents if self.split for folder in subfolders(parent)]
        split, ours = self.split.lower(), SPLIT_NAME.search(self.split)
        # COCO's test-dev2017 is a list of some of test2017's images.
        found = [f for f in folders if f.name.lower() in (split, split.replace("-dev", ""))] or [
            folder
            for folder in folders
            if ours and (theirs := SPLIT_NAME.fullmatch(re.sub("[_-]?images$", "", folder.name)))
            if ours[1].lower() == theirs[1].lower() and len({ours[2], theirs[2]} - {""}) < 2
        ]
        return [*found, *(f for folder in found for f in subfolders(folder, *IMAGE_FOLDERS))]
