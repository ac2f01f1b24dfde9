"""The arguments and options that several subcommands share."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from unihead_models.common.files import check_writable
from unihead_models.deploy.crowding import MAX_DETECTIONS
from unihead_models.errors import UserError

if TYPE_CHECKING:
    from unihead_models.data import Layout
    from unihead_models.detectors.base import Detector

MAX_SIDE, MAX_SHORT_SIDE = 8192, 4096
RUN_HELP = "A run's folder, a weights file, or with --model the authors' checkpoint."
DATA_HELP = "A COCO or Pascal VOC folder, or one COCO file."
_WORDS = {"none": "null", "yes": "true", "on": "true", "no": "false", "off": "false"}

Run = Annotated[Path, Argument(metavar="RUN", help=RUN_HELP)]
ReleasedModel = Annotated[
    str | None, Option("--model", metavar="NAME", help="The model in the authors' checkpoint.")
]
ModelOptions = Annotated[
    list[str] | None,
    Option("--option", "-o", metavar="KEY=VALUE", help="A model option, such as num_dat=3."),
]
ImageSize = Annotated[
    tuple[int, int] | None,
    Option(metavar="SHORT LONG", help="Resize to this short side, within this long side."),
]
Device = Annotated[
    Literal["auto", "cpu", "cuda", "mps"], Option(help="By default CUDA if present, or the CPU.")
]
MaxDetections = Annotated[
    int | None,
    Option(
        min=1,
        max=MAX_DETECTIONS,
        metavar="N",
        help="The most detections in an image. By default 100, or more for crowded scenes.",
    ),
]
Images = Annotated[
    Path | None, Option(metavar="DIR", help="Where the images are, when the layout does not say.")
]
Format = Annotated[
    Literal["coco", "voc"] | None, Option(help="Which labels to read, where there are two kinds.")
]
Orientation = Annotated[
    Literal["upright", "stored"] | None,
    Option(help="Whether photos with an EXIF rotation were labelled upright or as stored."),
]
KeepCrowds = Annotated[
    bool,
    Option(
        "--keep-crowds",
        help="Keep CVAT's and Datumaro's painted masks as the crowds that the file calls them.",
    ),
]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


def parse_options(pairs: list[str] | None) -> dict[str, Any]:
    """Read KEY=VALUE pairs. A value is a number, true, false or none, or else it is text."""
    options = {}
    for pair in pairs or ():
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not key or not equals:
            raise UserError(f"--option takes KEY=VALUE, such as num_dat=3, and got {pair!r}.")
        try:
            value = json.loads(_WORDS.get(text.lower(), text.lower()))
        except ValueError:
            value = text
        options[key.replace("-", "_")] = value
    return options


def check_sides(sides: tuple[int, int] | None) -> None:
    """Raise unless both sides of `--image-size` are within the limits."""
    if sides and not 1 <= min(sides) <= max(sides) <= MAX_SIDE:
        raise UserError(f"--image-size takes sides of 1 to {MAX_SIDE} pixels, and got {sides}.")


def short_and_long(image_size: tuple[int, int] | None) -> tuple[int, int] | None:
    """Check `--image-size`, whose two sides may come in either order."""
    check_sides(image_size)
    if image_size and min(image_size) > MAX_SHORT_SIDE:
        raise UserError(
            f"--image-size takes a short side of up to {MAX_SHORT_SIDE}, and got {image_size}. "
            "Cut larger pictures into tiles."
        )
    return (min(image_size), max(image_size)) if image_size else None


def check_picture_path(path: Path, layout: "Layout") -> None:
    """Raise if a picture cannot be written to `path`, or would replace one of the data's images."""
    check_writable(path)
    for split in layout.splits if path.exists() else ():
        files: list[Path] = []
        with suppress(UserError):  # A broken split is reported when it is used.
            files = [Path(file) for file in layout.load(split).files]
        if any(file.name == path.name and file.samefile(path) for file in files):
            raise UserError(f"{path} is one of the data set's images, so it is left alone.")


def open_model(
    run: Path,
    name: str | None,
    options: list[str] | None,
    image_size: tuple[int, int] | None = None,
    device: str = "cpu",
    own_classes: list[str] | None = None,
) -> "Detector":
    """Load the model that RUN, --model, --option, --image-size and --device describe."""
    from unihead_models.common.devices import choose_device
    from unihead_models.storage import weights
    from unihead_models.storage.card import with_card

    sides, target = short_and_long(image_size), choose_device(device)
    if options and (name is None or weights.is_ours(run)):
        raise UserError("--option is for the authors' checkpoints. Our weights store their own.")
    if name is None:
        model = weights.load(run)
    else:
        model = weights.load_checkpoint(run, name, parse_options(options), own_classes or ())
    return (with_card(model, image_size=sides) if sides else model).to(target)
