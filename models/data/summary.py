"""`unihead data`: what a data set holds, what is wrong with it, and a sheet of samples."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unihead_models.common.drawing import SHEET_CELL, SHEET_SAMPLES, draw_objects, save_sheet
from unihead_models.common.files import check_writable
from unihead_models.common.terminal import progress_bar, show, show_table
from unihead_models.data.dataset import DetectionDataset
from unihead_models.data.splits import WHOLE, Layout
from unihead_models.errors import UserError

_MAX_ERRORS = 20  # for each split


def summarise(layout: Layout, decode: bool) -> dict[str, Any]:
    """Count each split, and check its images: wholly if `decode`, or else by their headers.

    `problems` are what training works around, and `errors` are what would stop it.
    """
    summary: dict[str, Any] = {"found": str(layout), "splits": {}, "image_folders": {}}
    summary |= {"problems": [], "errors": []}
    if not any(name.lower().startswith("val") for name in layout.splits):
        summary["problems"].append("With no validation split, training holds out a fixed fifth.")
    decoded: set[str] = set()
    for name in [name for name in layout.splits if name != WHOLE] or [WHOLE]:
        try:
            dataset = layout.load(name)
            summary["splits"][name] = _counts(dataset)
            summary["image_folders"][name] = str(dataset.image_folder())
            summary["problems"] += [f"{name}: {problem}" for problem in dataset.problems()]
            if decode:
                summary["errors"] += _decoding_errors(dataset, decoded)
            else:
                dataset.check_headers()
        except UserError as error:
            if str(error) not in summary["errors"]:
                summary["errors"].append(str(error))
    return summary


def show_summary(summary: dict[str, Any]) -> None:
    """Print the result of `summarise`."""
    show(f"Found {summary['found']}.")
    if splits := summary["splits"]:
        keys = ("images", "images_without_objects", "objects", "crowd", "difficult", "masks")
        header = ("split", "images", "empty", "objects", "crowd", "difficult", "masks")
        show_table(header, [(name, *(s[key] for key in keys)) for name, s in splits.items()])
        classes = dict.fromkeys(name for split in splits.values() for name in split["classes"])
        rows = [(c, *(s["classes"].get(c, 0) for s in splits.values())) for c in classes]
        show_table(("class", *splits), rows)
    for name, folder in summary["image_folders"].items():
        show(f"The images of {name} are in {folder}.")
    for line in summary["problems"]:
        show(line)
    for line in summary["errors"]:
        show(f"Error: {line}")


def draw_sheet(dataset: DetectionDataset, path: Path) -> None:
    """Draw evenly spaced images of a split, with the objects that training would use."""
    count = min(len(dataset), SHEET_SAMPLES)
    pictures = [_sample(dataset, i) for i in np.linspace(0, len(dataset) - 1, count, dtype=int)]
    save_sheet(pictures, path)


def check_picture_path(path: Path, layout: Layout) -> None:
    """Raise if a picture cannot be written to `path`, or would replace one of the data's images."""
    check_writable(path)
    for split in layout.splits if path.exists() else ():
        files: list[Path] = []
        with suppress(UserError):  # A broken split is reported when it is used.
            files = [Path(file) for file in layout.load(split).files]
        if any(file.name == path.name and file.samefile(path) for file in files):
            raise UserError(f"{path} is one of the data set's images, so it is left alone.")


def _counts(dataset: DetectionDataset) -> dict[str, Any]:
    return {
        "images": len(dataset),
        "images_without_objects": dataset.count_empty_images(),
        "objects": int(dataset.trained_on.sum()),
        "crowd": int(dataset.crowd.sum()),
        "difficult": int(dataset.difficult.sum()),
        "masks": dataset.has_masks,
        "classes": dict(zip(dataset.classes, dataset.class_counts(), strict=True)),
    }


def _decoding_errors(dataset: DetectionDataset, decoded: set[str]) -> list[str]:
    errors = []
    with progress_bar() as progress:
        for index in progress.track(range(len(dataset)), description="Checking images"):
            if (file := dataset.files[index]) in decoded:
                continue
            decoded.add(file)
            try:
                dataset.pixels(index)
                for row in dataset.objects_of(index) if dataset.has_masks else ():
                    dataset.mask(row)
            except UserError as error:
                errors.append(str(error))
    if len(errors) > _MAX_ERRORS:
        errors[_MAX_ERRORS:] = [f"{len(errors) - _MAX_ERRORS:,} more bad images in {dataset.name}."]
    return errors


def _sample(dataset: DetectionDataset, index: int) -> Image.Image:
    small = ImageOps.contain(dataset.image(index), (SHEET_CELL, SHEET_CELL))
    target = dataset.target(index, small.size)
    boxes, labels = target["boxes"].tolist(), target["labels"].tolist()
    masks = [mask.numpy() for mask in target.get("masks", ())]
    return draw_objects(small, boxes, labels, [dataset.classes[label] for label in labels], masks)
