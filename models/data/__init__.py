"""COCO, Pascal VOC and YOLO data sets, in the layouts that labelling tools write."""

from os import PathLike
from pathlib import Path

from unihead_models.common.choices import Format, Orientation
from unihead_models.data.dataset import DetectionDataset
from unihead_models.data.layouts import find_layout
from unihead_models.data.options import DataOptions
from unihead_models.data.splits import Layout

__all__ = ["DataOptions", "DetectionDataset", "Layout", "find_layout", "load_dataset"]


def load_dataset(
    path: str | PathLike[str],
    split: str,
    *,
    images: str | PathLike[str] | None = None,
    format: Format | None = None,
    orientation: Orientation | None = None,
    keep_crowds: bool = False,
) -> DetectionDataset:
    """Open one split, such as "train" or "val", of a folder, a COCO file or a data.yaml.

    The keywords are those of `DataOptions`.
    """
    folder = None if images is None else Path(images)
    options = DataOptions(folder, orientation, keep_crowds, format)
    return find_layout(Path(path), options).load(split)
