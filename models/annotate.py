"""`unihead predict`: image files in, annotated pictures and one JSON file out."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from torch import nn

from unihead_models.data.folders import list_files
from unihead_models.data.images import IMAGE_SUFFIXES, read_image
from unihead_models.data.masks import decode_mask
from unihead_models.drawing import draw_objects, save_image
from unihead_models.errors import UserError
from unihead_models.files import write_json
from unihead_models.inference import Detections, predict
from unihead_models.terminal import progress_bar, say

DETECTIONS_FILE = "detections.json"


def annotate_files(model: nn.Module, inputs: Sequence[Path], out: Path, threshold: float) -> None:
    """Detect objects in image files and folders. A bad image is reported once the rest are done."""
    pictures = _picture_paths(_image_files(inputs, out), out)
    records: list[dict[str, Any]] = []
    failures = 0
    if not (out / DETECTIONS_FILE).exists():
        write_json(out / DETECTIONS_FILE, [])  # Even a stopped call marks its pictures as ours.
    with progress_bar() as progress:
        for file in progress.track(pictures, description="Detecting"):
            try:
                image = read_image(file)
            except UserError as error:
                say(f"Skipped: {error}")
                failures += 1
                continue
            found = predict(model, image, threshold)
            save_image(_draw(image, found), pictures[file])
            size = {"width": image.width, "height": image.height}
            records.append({"file": str(file), **size, "detections": _as_json(found)})
    write_json(out / DETECTIONS_FILE, records)
    objects = sum(len(record["detections"]) for record in records)
    say(f"Found {objects:,} objects in {len(records):,} images. Wrote {out / DETECTIONS_FILE}.")
    if failures:
        raise UserError(f"{failures:,} of {len(pictures):,} images could not be read.")


def _image_files(inputs: Sequence[Path], out: Path) -> list[Path]:
    """Expand folders, with their subfolders, but leave out the pictures of an earlier call."""
    files = []
    for path in inputs:
        if not path.is_dir():
            files.append(path)
            continue
        found = []
        for parent, folders, _ in os.walk(path):
            folders[:] = sorted(
                name
                for name in folders
                if not name.startswith(".") and Path(parent, name).resolve() != out.resolve()
            )
            found += [Path(parent, name) for name in list_files(Path(parent), IMAGE_SUFFIXES)]
        if not found:
            raise UserError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES)}).")
        files += found
    return files


def _picture_paths(files: Sequence[Path], out: Path) -> dict[Path, Path]:
    """Mirror the images' folders under `out`, so that equal names do not collide."""
    places = {file.parent.resolve() / file.name: file for file in files}
    folders = [place.parent for place in places if place.exists()]
    root = Path(os.path.commonpath(folders or [out.resolve()]))
    pictures = {}
    for place, file in places.items():
        picture = out / (place.relative_to(root) if place.exists() else place.name)
        if picture.suffix.lower() not in IMAGE_SUFFIXES:
            picture = picture.with_name(f"{picture.name}.jpg")
        pictures[file] = picture
    originals = {place.resolve() for place in places}
    used_before = (out / DETECTIONS_FILE).exists()
    for picture in pictures.values():
        if picture.resolve() in originals or (not used_before and picture.exists()):
            raise UserError(
                f"Writing to {out} would overwrite the image {picture}. Use another folder."
            )
    return pictures


def _draw(image: Image.Image, found: Detections) -> Image.Image:
    captions = [
        f"{name} {score:.2f}" for name, score in zip(found.names, found.scores, strict=True)
    ]
    masks = map(decode_mask, found.masks or ())  # One at a time, since each is the image's size.
    return draw_objects(image, found.boxes.tolist(), found.labels.tolist(), captions, masks)


def _as_json(found: Detections) -> list[dict[str, Any]]:
    return [
        {
            "class": name,
            "label": int(found.labels[row]),
            "score": round(float(found.scores[row]), 4),
            "box": found.boxes[row].round(2).tolist(),
            **({"mask": found.masks[row]} if found.masks else {}),
        }
        for row, name in enumerate(found.names)
    ]
