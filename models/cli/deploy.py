"""`unihead predict` and `unihead export`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unihead_models.cli.allocator import keep_freed_memory
from unihead_models.cli.parameters import (
    Classes,
    Device,
    ImageSize,
    MaxDetections,
    ModelOptions,
    NmsIou,
    ReleasedModel,
    Run,
    Threshold,
    parse_options,
)
from unihead_models.errors import UserError


def predict(
    run: Run,
    inputs: Annotated[
        list[Path],
        Argument(metavar="FILE_OR_FOLDER...", help="Images, videos, or folders with subfolders."),
    ],
    out: Annotated[Path, Option(help="The folder for the copies and detections.json.")],
    threshold: Threshold = 0.3,
    nms_iou: NmsIou = None,
    max_detections: MaxDetections = None,
    classes: Classes = None,
    model: ReleasedModel = None,
    option: ModelOptions = None,
    image_size: ImageSize = None,
    device: Device = "auto",
) -> None:
    """Detect objects in images and videos, and write annotated copies and JSON."""
    from unihead_models.deploy.annotate import annotate_files
    from unihead_models.deploy.controls import Controls
    from unihead_models.deploy.opening import open_model

    controls = Controls(threshold, nms_iou, max_detections, classes)
    keep_freed_memory()
    detector = open_model(run, model, parse_options(option), image_size, device)
    annotate_files(detector, inputs, out, controls)


def export(
    run: Run,
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    image: Annotated[
        Path | None, Option(help="The picture to check on. By default, one of the run's own.")
    ] = None,
    threshold: Threshold = None,
    nms_iou: NmsIou = None,
    max_detections: MaxDetections = None,
    classes: Classes = None,
    model: ReleasedModel = None,
    option: ModelOptions = None,
    image_size: ImageSize = None,
) -> None:
    """Write an ONNX file, post-processing included, and check it against PyTorch."""
    from unihead_models.data.images import read_image
    from unihead_models.deploy.controls import Controls
    from unihead_models.deploy.export import export_onnx
    from unihead_models.deploy.opening import open_model
    from unihead_models.storage.card import card_of, with_card
    from unihead_models.storage.settings import layout_of, settings_beside

    controls = Controls(threshold, nms_iou, max_detections, classes)
    detector = open_model(run, model, parse_options(option), image_size)
    if max_detections:
        detector = with_card(detector, max_detections=max_detections)
    read = partial(read_image, pixel_range=card_of(detector).pixel_range)
    sample = read(image) if image else None
    if sample is None and (layout := layout_of(settings_beside(run))):
        with suppress(UserError, OSError):  # The data may have changed since.
            sample = read(layout.load("val").files[0])
    export_onnx(controls.limit(detector), file, sample, threshold)
