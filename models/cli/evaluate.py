"""`unihead eval`."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from unihead_models.cli import parameters
from unihead_models.cli.parameters import DATA_HELP, RUN_HELP


def evaluate(
    context: Context,
    data: Annotated[Path, Option(help=DATA_HELP)],
    run: Annotated[Path | None, Argument(metavar="RUN", help=RUN_HELP)] = None,
    split: Annotated[str | None, Option(help="The split to score. The default is val.")] = None,
    include_trained: Annotated[
        bool, Option("--include-trained", help="Also score images that RUN was trained on.")
    ] = False,
    detections: Annotated[
        Path | None, Option(help="Score this COCO results file, in place of RUN.")
    ] = None,
    results: Annotated[
        Path | None, Option(help="Write a COCO results file, as the test-dev server takes.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Write precision-recall plots to this file.")] = None,
    confusion: Annotated[Path | None, Option(help="Plot a confusion matrix to this file.")] = None,
    worst: Annotated[
        Path | None, Option(help="Draw the images with the most mistakes to this file.")
    ] = None,
    threshold: parameters.Threshold = None,
    nms_iou: parameters.NmsIou = None,
    max_detections: parameters.MaxDetections = None,
    classes: parameters.Classes = None,
    images: parameters.Images = None,
    format: parameters.Format = None,
    orientation: parameters.Orientation = None,
    keep_crowds: parameters.KeepCrowds = False,
    model: parameters.ReleasedModel = None,
    option: parameters.ModelOptions = None,
    image_size: parameters.ImageSize = None,
    device: parameters.Device = "auto",
    as_json: parameters.AsJson = False,
) -> None:
    """Score a detector or a results file by COCO's and Pascal VOC's rules."""
    given: dict[str, Any] = context.params | {"options": parameters.parse_options(option)}
    del given["option"], given["as_json"]

    from unihead_models.evaluation.evaluate import Request, score
    from unihead_models.evaluation.report import Report

    def present(report: Report) -> None:
        if as_json:
            print(json.dumps(report.figures()))
        else:
            report.show()

    score(Request(**given), present)
