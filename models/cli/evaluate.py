"""`unihead eval`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unihead_models.cli import parameters
from unihead_models.cli.parameters import DATA_HELP, RUN_HELP
from unihead_models.common.terminal import say
from unihead_models.deploy import crowding
from unihead_models.errors import UserError


def evaluate(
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
    max_detections: parameters.MaxDetections = None,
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
    if (run is None) == (detections is None):
        raise UserError("Give either a RUN or --detections RESULTS.json.")

    from unihead_models.common.plotting import check_plot_path
    from unihead_models.data import DataOptions, find_layout
    from unihead_models.evaluation import results as results_files
    from unihead_models.evaluation.choice import images_for_weights
    from unihead_models.evaluation.detect import detect_dataset
    from unihead_models.evaluation.report import Report
    from unihead_models.storage.card import card_of, with_card
    from unihead_models.storage.version_1 import recall

    layout = find_layout(data, DataOptions(images, orientation, keep_crowds, format))
    if plot:
        check_plot_path(plot)
        parameters.check_picture_path(plot, layout)
    if results:
        results_files.check_results_path(results)
        if detections and results.resolve() == detections.resolve():
            raise UserError(f"--results would replace {detections}, which is being scored.")
    say(f"Found {layout}.")
    if run:
        dataset = images_for_weights(layout, split, recall(run, layout), include_trained)
    elif detections:
        dataset = results_files.images_for_results(detections, layout, split)
    crowd = dataset.most_objects()
    limit = max_detections or crowding.limit_for(crowd) or crowding.COCO_LIMIT
    for note in filter(None, (*dataset.notes, crowding.describe(crowd, limit))):
        say(note)
    if run:
        detector = parameters.open_model(run, model, option, image_size, device, dataset.classes)
        room = max(card_of(detector).max_detections or 0, crowding.limit_for(crowd) or 0)
        detector = with_card(detector, max_detections=max_detections or room or None)
        found = detect_dataset(detector, dataset)
    elif detections:
        found = results_files.read_results(detections, dataset)
    if not len(dataset.labels):
        say(f"The split {dataset.name!r} has no labelled objects, so it has no AP.")

    try:
        if results:
            results_files.write_results(results, dataset, found)
            say(f"Wrote {results}.")
    finally:  # A full disk must not cost the scores as well.
        report = Report(dataset, found, limit)
        if as_json:
            print(json.dumps(report.figures()))
        elif len(dataset.labels):
            report.show()
    if plot:
        report.plot(plot)
        say(f"Wrote {plot}.")
