"""`unihead predict` and `unihead export`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unihead_models.cli.parameters import (
    Device,
    ImageSize,
    ModelOptions,
    ReleasedModel,
    Run,
    open_model,
    settings_of,
)
from unihead_models.errors import UserError


def predict(
    run: Run,
    images: Annotated[
        list[Path], Argument(metavar="IMAGE_OR_FOLDER...", help="Folders include their subfolders.")
    ],
    out: Annotated[Path, Option(help="The folder for the pictures and detections.json.")],
    threshold: Annotated[float, Option(min=0, max=1, help="The lowest score to keep.")] = 0.3,
    model: ReleasedModel = None,
    option: ModelOptions = None,
    image_size: ImageSize = None,
    device: Device = "auto",
) -> None:
    """Detect objects in images, and write annotated copies and JSON."""
    from unihead_models.annotate import annotate_files

    annotate_files(open_model(run, model, option, image_size, device), images, out, threshold)


def export(
    run: Run,
    file: Annotated[Path, Argument(metavar="FILE.onnx", help="The file to write.")],
    image: Annotated[
        Path | None, Option(help="The picture to check on. By default, one of the run's own.")
    ] = None,
    model: ReleasedModel = None,
    option: ModelOptions = None,
    image_size: ImageSize = None,
) -> None:
    """Write an ONNX file, post-processing included, and check it against PyTorch."""
    from unihead_models.data import load_dataset
    from unihead_models.data.images import read_image
    from unihead_models.export import export_onnx

    detector = open_model(run, model, option, image_size)
    sample = read_image(image) if image else None
    if sample is None and (data := settings_of(run).get("data")):
        with suppress(UserError, OSError):  # The data may have moved since.
            sample = read_image(load_dataset(str(data), "val").files[0])
    export_onnx(detector, file, sample)
