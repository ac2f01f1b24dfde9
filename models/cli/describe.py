"""`unihead data`, `unihead models` and `unihead flops`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from unihead_models.cli import parameters
from unihead_models.cli.parameters import DATA_HELP, AsJson, ModelOptions
from unihead_models.common.checks import check_sides
from unihead_models.common.terminal import say, show
from unihead_models.errors import UserError


def data(
    path: Annotated[Path, Argument(metavar="DIR", help=DATA_HELP)],
    sheet: Annotated[Path | None, Option(help="Draw a sheet of samples to this file.")] = None,
    split: Annotated[str | None, Option(help="The split that the sheet shows.")] = None,
    decode: Annotated[
        bool, Option("--decode/--no-decode", help="Decode every image, or read only its header.")
    ] = True,
    images: parameters.Images = None,
    format: parameters.Format = None,
    orientation: parameters.Orientation = None,
    keep_crowds: parameters.KeepCrowds = False,
    as_json: AsJson = False,
) -> None:
    """Show a data set's splits, classes, counts and problems."""
    from unihead_models.data import DataOptions, find_layout, summary

    layout = find_layout(path, DataOptions(images, orientation, keep_crowds, format))
    if sheet:
        summary.check_picture_path(sheet, layout)
    found = summary.summarise(layout, decode)
    if as_json:
        print(json.dumps(found))
    else:
        summary.show_summary(found)
    if found["errors"]:
        raise Exit(1)
    if sheet:
        shown = split or min(layout.splits, key=lambda name: not name.lower().startswith("train"))
        summary.draw_sheet(layout.load(shown), sheet)
        say(f"Wrote {sheet}.")


def models() -> None:
    """List the models' names."""
    from unihead_models.detectors.factory import list_models

    for name in list_models():
        show(name)


def flops(
    model: Annotated[str, Argument(metavar="MODEL", help="See `unihead models`.")],
    image_size: Annotated[
        tuple[int, int], Option(metavar="HEIGHT WIDTH", help="The input's size.")
    ] = (800, 1280),
    option: ModelOptions = None,
    as_json: AsJson = False,
) -> None:
    """Count a model's trainable parameters, and its multiply-adds for one image."""
    check_sides(image_size)
    options = parameters.parse_options(option)

    from unihead_models.detectors.flops import count

    try:
        cost = count(model, image_size, **options)
    except (TypeError, ValueError) as error:
        raise UserError(str(error)) from error
    if as_json:
        print(json.dumps({"model": model, "parameters": cost.parameters, "macs": cost.macs}))
    else:
        show(
            f"{model}: {cost.parameters:,} trainable parameters, and {cost.macs / 1e9:.2f} G "
            f"multiply-adds at {image_size[0]}×{image_size[1]}"
        )
