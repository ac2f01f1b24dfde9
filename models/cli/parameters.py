"""The arguments and options that several subcommands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from unihead_models.common import choices
from unihead_models.deploy.crowding import MAX_DETECTIONS
from unihead_models.errors import UserError

RUN_HELP = "A run's folder, a weights file, or with --model the authors' checkpoint."
DATA_HELP = "A COCO, Pascal VOC or YOLO folder, a COCO file or a data.yaml."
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
Device = Annotated[choices.Device, Option(help="By default CUDA if present, or the CPU.")]
MaxDetections = Annotated[
    int | None,
    Option(
        min=1,
        max=MAX_DETECTIONS,
        metavar="N",
        help="The most detections in an image. By default 100, or more for crowded scenes.",
    ),
]
NmsIou = Annotated[
    float | None,
    Option(metavar="X", help="Of two boxes of a class that overlap by more, drop the weaker."),
]
Classes = Annotated[str | None, Option(metavar="A,B", help="Keep only these classes.")]
Threshold = Annotated[float | None, Option(metavar="SCORE", help="The lowest score to keep.")]
Images = Annotated[
    Path | None, Option(metavar="DIR", help="Where the images are, when the layout does not say.")
]
Format = Annotated[
    choices.Format | None, Option(help="Which labels to read, where there are two kinds.")
]
Orientation = Annotated[
    choices.Orientation | None,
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
