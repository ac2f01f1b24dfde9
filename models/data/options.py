"""The choices that settle how a data set is read, where its files leave that open."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from unihead_models.errors import UserError

Format = Literal["coco", "voc"]
Orientation = Literal["upright", "stored"]


@dataclass(frozen=True)
class DataOptions:
    """The command's `--images`, `--orientation`, `--keep-crowds` and `--format`."""

    images: Path | None = None  # where the images are, when the layout does not say
    orientation: Orientation | None = None  # how photos with an EXIF rotation were labelled
    keep_crowds: bool = False  # whether CVAT's painted masks stay the crowds that it calls them
    format: Format | None = None  # which labels to read, where a folder has two kinds

    def __post_init__(self) -> None:
        for name, kind in (("orientation", Orientation), ("format", Format)):
            if (value := getattr(self, name)) not in (None, *get_args(kind)):
                raise UserError(f"{name} is {' or '.join(get_args(kind))}, and got {value!r}.")
