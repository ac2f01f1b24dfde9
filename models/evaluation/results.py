"""COCO results files, which carry the data set's own image and category ids.

The format cannot tell an image with no detections from one that was never looked at. So a small
file beside ours lists the images that they cover.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as mask_utils

from unihead_models.common.files import (
    check_writable,
    checksum,
    no_garbage_collection,
    read_json,
    write_json,
)
from unihead_models.common.terminal import say
from unihead_models.data import DetectionDataset, Layout
from unihead_models.data.coco import Entry, for_each_entry, look_up, read_box
from unihead_models.data.masks import Rle, to_rle
from unihead_models.data.records import id_key, number
from unihead_models.deploy.detections import Detections
from unihead_models.errors import UserError
from unihead_models.evaluation.choice import default_split
from unihead_models.evaluation.coco import to_xywh

_COVERAGE_SUFFIX, _COVERAGE_VERSION = ".images", 1
_HEAD_BYTES = 16 << 20  # More than any first entry takes.


class _Result(NamedTuple):
    box: tuple[float, float, float, float]
    score: float
    label: int
    mask: Rle | None


def check_results_path(path: Path) -> None:
    """Raise if `path` cannot be written, or holds something else, such as annotations."""
    check_writable(path)
    if path.exists() and not _holds_results(path):
        raise UserError(f"{path} exists and is not a results file, so it is left alone.")


def _holds_results(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace").strip()
    entries = head.removeprefix("[").lstrip()
    if entries in ("", "]"):
        return True
    with suppress(ValueError, RecursionError):
        first, _ = json.JSONDecoder().raw_decode(entries)
        return head != entries and isinstance(first, dict) and {"image_id", "score"} <= first.keys()
    return False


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
                **({} if image.boxes_are_from_masks else {"bbox": bbox}),
                "score": round(float(image.scores[row]), 9),  # Finer than float32, so no new ties.
                **({"segmentation": image.masks[row]} if image.masks else {}),
            }
            for row, bbox in enumerate(to_xywh(image.boxes).round(3).tolist())
        ]
    write_json(path, entries)
    coverage = {
        "format_version": _COVERAGE_VERSION,
        "results_sha256": checksum(path),
        **{key: getattr(dataset, key) for key in ("name", "source", "part")},
        "image_ids": list(dataset.ids),
    }
    write_json(_coverage_path(path), coverage)


def images_for_results(path: Path, layout: Layout, split: str | None) -> DetectionDataset:
    """Open `split`, or else the images that a results file was made on."""
    named = layout.load(split) if split else None
    covered = _covered_images(path, layout)
    if covered and (not named or (named.source, named.part) == (covered.source, covered.part)):
        if not named or len(named) != len(covered):
            say(f"Scoring the {len(covered):,} images that {_coverage_path(path)} lists.")
        return covered
    dataset = named or default_split(layout)
    if dataset.part == "fifth":
        return _fifth_with(_mentioned(path, layout.load(dataset.source)), layout) or dataset
    return dataset if named or not layout.is_undivided else _whole_or_fifth(path, layout, dataset)


def _covered_images(path: Path, layout: Layout) -> DetectionDataset | None:
    with suppress(LookupError, OSError, TypeError, ValueError):  # It is absent, or not for these.
        coverage = read_json(_coverage_path(path))
        is_current = coverage["format_version"] == _COVERAGE_VERSION
        if is_current and coverage["results_sha256"] == checksum(path):
            whole = layout.load(coverage["source"])
            index_of = _index_of(whole)
            indices = [index_of[id_key(image)] for image in coverage["image_ids"]]
            covered = whole.subset(indices, str(coverage["name"]))
            covered.part = coverage["part"]
            return covered
    return None


def _whole_or_fifth(path: Path, layout: Layout, whole: DetectionDataset) -> DetectionDataset:
    """Tell results for a whole data set from those for the fifth that training holds out."""
    mentioned = _mentioned(path, whole)
    labelled = {key for key, index in _index_of(whole).items() if len(whole.objects_of(index))}
    if len(whole) < 2 or 2 * len(labelled & mentioned) >= len(labelled):
        return whole
    counts = f"{path} has detections in only {len(mentioned):,} of the {len(whole):,} images"
    if not (fifth := _fifth_with(mentioned, layout)):
        raise UserError(f"{counts}. If it was made on all of them, pass --split all.")
    say(f"{counts}, and none outside the held-out fifth. That is scored, unless --split all.")
    return fifth


def _fifth_with(mentioned: set[str], layout: Layout) -> DetectionDataset | None:
    """Return the fifth that has these images: today's, unless they point to version 1's."""
    earlier, current = layout.load("val", version=1), layout.load("val")
    if mentioned == _index_of(earlier).keys():
        return earlier
    return next((f for f in (current, earlier) if mentioned <= _index_of(f).keys()), None)


@no_garbage_collection()
def _mentioned(path: Path, dataset: DetectionDataset) -> set[str]:
    """Return the ids of the images in which a results file has detections."""
    keys, mentioned = {key: key for key in _index_of(dataset)}, set()
    entries = read_json(path)
    for_each_entry(path, "results", entries, lambda e: mentioned.add(look_up(e, "image_id", keys)))
    return mentioned


def _coverage_path(path: Path) -> Path:
    return path.with_name(path.name + _COVERAGE_SUFFIX)


def _index_of(dataset: DetectionDataset) -> dict[str, int]:
    return {id_key(image): index for index, image in enumerate(dataset.ids)}


@no_garbage_collection()
def read_results(path: Path, dataset: DetectionDataset) -> list[Detections]:
    """Read anyone's results file, as the detections of each of the data set's images."""
    index_of = _index_of(dataset)
    label_of = {id_key(category): label for category, label in dataset.categories}
    images: list[list[_Result]] = [[] for _ in range(len(dataset))]

    def read(entry: Entry) -> None:
        index = look_up(entry, "image_id", index_of)
        segmentation = entry.get("segmentation")
        mask = to_rle(segmentation, dataset.size(index)) if segmentation else None
        bbox = mask_utils.toBbox(mask).tolist() if mask and not entry.get("bbox") else entry["bbox"]
        label = look_up(entry, "category_id", label_of)
        images[index].append(_Result(read_box(bbox), number(entry["score"], "score"), label, mask))

    entries = read_json(path)
    for_each_entry(path, "results", entries, read)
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
            boxes_are_from_masks=bool(entries) and not entries[0].get("bbox"),
        )
        for image in images
    ]
