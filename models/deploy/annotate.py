"""`unihead predict`: image files in, annotated pictures and one JSON file out."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from unihead_models.common.drawing import draw_objects
from unihead_models.common.locking import exclusive_use
from unihead_models.common.signals import handling
from unihead_models.common.terminal import progress_bar, say
from unihead_models.data.folders import list_files
from unihead_models.data.images import IMAGE_SUFFIXES, read_image
from unihead_models.data.masks import decode_mask
from unihead_models.deploy.inference import Detections, predict
from unihead_models.deploy.predictions import DetectionsFile, is_our_picture, save_picture
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.card import card_of


def annotate_files(
    model: Detector,
    inputs: Sequence[Path],
    out: Path,
    threshold: float,
    max_detections: int | None = None,
) -> None:
    """Detect objects in image files and folders. A bad image is reported once the rest are done."""
    pictures = _picture_paths(_image_files(inputs, out), out)
    failures = cut_short = 0
    with exclusive_use(out), handling(signal.SIGTERM, signal.default_int_handler):
        results = DetectionsFile(out)
        try:
            with progress_bar() as progress:
                for file in progress.track(pictures, description="Detecting"):
                    try:
                        image = read_image(file, pixel_range=card_of(model).pixel_range)
                    except UserError as error:
                        say(f"Skipped: {error}")
                        failures += 1
                        continue
                    found = predict(model, image, threshold, max_detections=max_detections)
                    cut_short += found.is_cut_short
                    size = {"width": image.width, "height": image.height}
                    results.add({"file": str(file), **size, "detections": _as_json(found)})
                    save_picture(_draw(image, found), pictures[file])
        finally:
            results.write()
            _summarise(results, len(pictures), cut_short)
    if failures:
        raise UserError(f"{failures:,} of {len(pictures):,} images could not be read.")


def _summarise(results: DetectionsFile, images: int, cut_short: int) -> None:
    objects, done = sum(len(r["detections"]) for r in results.records), len(results.records)
    share = f"{done:,}" if done == images else f"{done:,} of {images:,}"
    say(f"Found {objects:,} objects in {share} images. Wrote {results.path}.")
    if results.earlier:
        say(f"It also keeps the records of {len(results.earlier):,} images from earlier calls.")
    if cut_short:
        say(f"Images that may hold more objects: {cut_short:,}. Raise --max-detections.")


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
    for picture in pictures.values():
        if picture.resolve() in originals or (picture.exists() and not is_our_picture(picture)):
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
