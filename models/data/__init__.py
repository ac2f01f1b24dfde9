"""COCO and Pascal VOC data sets, in the layouts that labelling tools write."""

from os import PathLike
from pathlib import Path

from unihead_models.data.dataset import DetectionDataset
from unihead_models.data.layouts import Layout, find_layout

__all__ = ["DetectionDataset", "Layout", "find_layout", "load_dataset"]


def load_dataset(path: str | PathLike[str], split: str) -> DetectionDataset:
    """Open one split, such as "train" or "val", of the data set in a folder or a COCO file."""
    return find_layout(Path(path)).load(split)
