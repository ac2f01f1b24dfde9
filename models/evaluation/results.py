"""COCO results files, which carry the data set's own image and category ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from unihead_models.data.coco import Entry, for_each_entry, look_up, read_box
from unihead_models.data.dataset import DetectionDataset
from unihead_models.data.masks import Rle, to_rle
from unihead_models.data.records import id_key, number
from unihead_models.errors import UserError
from unihead_models.evaluation.coco import to_xywh
from unihead_models.files import no_garbage_collection, read_json, write_json
from unihead_models.inference import Detections


class _Result(NamedTuple):
    box: tuple[float, float, float, float]
    score: float
    label: int
    mask: Rle | None


def check_results_path(path: Path) -> None:
    """Raise if writing results to `path` would replace something else, such as annotations."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if file.read(1) != b"[":
                raise UserError(f"{path} exists and is not a results file, so it is left alone.")


def write_results(path: Path, dataset: DetectionDataset, found: Sequence[Detections]) -> None:
    """Write each image's detections in the form that COCO's evaluation server takes."""
    category_of = {label: category for category, label in reversed(dataset.categories)}
    entries: list[dict[str, Any]] = []
    for index, image in enumerate(found):
        image_id = dataset.ids[index]
        entries += [
            {
                "image_id": image_id,
                "category_id": category_of[image.labels[row]],
                "bbox": bbox,
                "score": round(float(image.scores[row]), 7),
                **({"segmentation": image.masks[row]} if image.masks else {}),
            }
            for row, bbox in enumerate(to_xywh(image.boxes).round(3).tolist())
        ]
    write_json(path, entries)


@no_garbage_collection()
def read_results(path: Path, dataset: DetectionDataset) -> list[Detections]:
    """Read anyone's results file, as the detections of each of the data set's images."""
    index_of = {id_key(dataset.ids[index]): index for index in range(len(dataset))}
    label_of = {id_key(category): label for category, label in dataset.categories}
    images: list[list[_Result]] = [[] for _ in range(len(dataset))]

    def read(entry: Entry) -> None:
        index = look_up(entry, "image_id", index_of)
        segmentation = entry.get("segmentation")
        mask = to_rle(segmentation, dataset.size(index)) if segmentation else None
        bbox = mask_utils.toBbox(mask).tolist() if mask and not entry.get("bbox") else entry["bbox"]
        label = look_up(entry, "category_id", label_of)
        images[index].append(_Result(read_box(bbox), number(entry["score"], "score"), label, mask))

    for_each_entry(path, "results", read_json(path), read)
    masked = {result.mask is not None for image in images for result in image}
    if len(masked) > 1:
        raise UserError(f"{path}: some results have a segmentation, and others have none.")
    return [
        Detections(
            boxes=np.array([result.box for result in image], np.float64).reshape(-1, 4),
            scores=np.array([result.score for result in image], np.float64),
            labels=np.array([result.label for result in image], np.int64),
            classes=dataset.classes,
            masks=[result.mask for result in image if result.mask] if True in masked else None,
        )
        for image in images
    ]
