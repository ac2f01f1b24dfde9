"""The choices that settle how a data set is read, where its files leave that open."""

from dataclasses import dataclass
from pathlib import Path

from unihead_models.common.checks import check_choice
from unihead_models.common.choices import Format, Orientation


@dataclass(frozen=True)
class DataOptions:
    """The command's `--images`, `--orientation`, `--keep-crowds` and `--format`."""

    images: Path | None = None  # where the images are, when the layout does not say
    orientation: Orientation | None = None  # how photos with an EXIF rotation were labelled
    keep_crowds: bool = False  # whether CVAT's painted masks stay the crowds that it calls them
    format: Format | None = None  # which labels to read, where a folder has two kinds

    def __post_init__(self) -> None:
        check_choice("orientation", self.orientation, Orientation)
        check_choice("format", self.format, Format)
        if self.images is not None:  # Python's callers may give text.
            object.__setattr__(self, "images", Path(self.images))
