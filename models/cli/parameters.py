"""The arguments and options that several subcommands share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from unihead_models.errors import UserError
from unihead_models.files import read_json

if TYPE_CHECKING:
    from torch import nn

MAX_SIDE = 8192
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


def check_sides(sides: tuple[int, int] | None, option: str) -> None:
    """Raise unless both sides of a size are within the limits."""
    if sides and not 1 <= min(sides) <= max(sides) <= MAX_SIDE:
        raise UserError(f"{option} takes sides of 1 to {MAX_SIDE} pixels, and got {sides}.")


def short_and_long(image_size: tuple[int, int] | None) -> tuple[int, int] | None:
    """Check `--image-size`, whose two sides may come in either order."""
    check_sides(image_size, "--image-size")
    return (min(image_size), max(image_size)) if image_size else None


def settings_of(run: Path) -> dict[str, Any]:
    """Return the settings of a run, or of the run whose folder holds a weights file, if any."""
    file = (run if run.is_dir() else run.parent) / "settings.json"
    settings = read_json(file) if file.is_file() else None
    return settings if isinstance(settings, dict) else {}


def open_model(
    run: Path,
    name: str | None,
    options: list[str] | None,
    image_size: tuple[int, int] | None = None,
    device: str = "cpu",
    own_classes: list[str] | None = None,
) -> "nn.Module":
    """Load the model that RUN, --model, --option, --image-size and --device describe."""
    from dataclasses import replace

    from unihead_models import weights
    from unihead_models.devices import choose_device

    sides, target = short_and_long(image_size), choose_device(device)
    if options and (name is None or weights.is_ours(run)):
        raise UserError("--option is for the authors' checkpoints. Our weights store their own.")
    if name is None:
        model = weights.load(run)
    else:
        model = weights.load_checkpoint(run, name, parse_options(options), own_classes or ())
    if sides:
        replace(weights.card_of(model), image_size=sides).attach(model)
    return model.to(target)
