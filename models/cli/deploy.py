"""`unihead predict` and `unihead export`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unihead_models.cli.parameters import (
    Device,
    ImageSize,
    MaxDetections,
    ModelOptions,
    ReleasedModel,
    Run,
    open_model,
)
from unihead_models.errors import UserError


def predict(
    run: Run,
    images: Annotated[
        list[Path], Argument(metavar="IMAGE_OR_FOLDER...", help="Folders include their subfolders.")
    ],
    out: Annotated[Path, Option(help="The folder for the pictures and detections.json.")],
    threshold: Annotated[float, Option(min=0, max=1, help="The lowest score to keep.")] = 0.3,
    max_detections: MaxDetections = None,
    model: ReleasedModel = None,
    option: ModelOptions = None,
    image_size: ImageSize = None,
    device: Device = "auto",
) -> None:
    """Detect objects in images, and write annotated copies and JSON."""
    from unihead_models.deploy.annotate import annotate_files

    if not 0 <= threshold <= 1:  # NaN passes the option's own limits.
        raise UserError(f"--threshold must be from 0 to 1, and is {threshold}.")
    detector = open_model(run, model, option, image_size, device)
    annotate_files(detector, images, out, threshold, max_detections)


def export(
    run: Run,
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    image: Annotated[
        Path | None, Option(help="The picture to check on. By default, one of the run's own.")
    ] = None,
    max_detections: MaxDetections = None,
    model: ReleasedModel = None,
    option: ModelOptions = None,
    image_size: ImageSize = None,
) -> None:
    """Write an ONNX file, post-processing included, and check it against PyTorch."""
    from unihead_models.data.images import read_image
    from unihead_models.deploy.export import export_onnx
    from unihead_models.storage.card import card_of, with_card
    from unihead_models.storage.settings import layout_of, settings_beside

    detector = open_model(run, model, option, image_size)
    if max_detections:
        detector = with_card(detector, max_detections=max_detections)
    read = partial(read_image, pixel_range=card_of(detector).pixel_range)
    sample = read(image) if image else None
    if sample is None and (layout := layout_of(settings_beside(run))):
        with suppress(UserError, OSError):  # The data may have changed since.
            sample = read(layout.load("val").files[0])
    export_onnx(detector, file, sample)
