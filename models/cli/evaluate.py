"""`unihead eval`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from unihead_models.cli.parameters import (
    DATA_HELP,
    RUN_HELP,
    AsJson,
    Device,
    ImageSize,
    ModelOptions,
    ReleasedModel,
    open_model,
    settings_of,
)
from unihead_models.errors import UserError
from unihead_models.terminal import say

if TYPE_CHECKING:
    from unihead_models.data import DetectionDataset, Layout


def evaluate(
    data: Annotated[Path, Option(help=DATA_HELP)],
    run: Annotated[Path | None, Argument(metavar="RUN", help=RUN_HELP)] = None,
    split: Annotated[str | None, Option(help="The split to score. The default is val.")] = None,
    detections: Annotated[
        Path | None, Option(help="Score this COCO results file, in place of RUN.")
    ] = None,
    results: Annotated[
        Path | None, Option(help="Write a COCO results file, as the test-dev server takes.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Write precision-recall plots to this file.")] = None,
    model: ReleasedModel = None,
    option: ModelOptions = None,
    image_size: ImageSize = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Score a detector or a results file by COCO's and Pascal VOC's rules."""
    if (run is None) == (detections is None):
        raise UserError("Give either a RUN or --detections RESULTS.json.")

    from unihead_models.data import find_layout
    from unihead_models.evaluation.detect import detect_dataset
    from unihead_models.evaluation.report import Report
    from unihead_models.evaluation.results import check_results_path, read_results, write_results
    from unihead_models.plotting import check_plot_path

    if plot:
        check_plot_path(plot)
    if results:
        check_results_path(results)
    layout = find_layout(data)
    say(f"Found {layout}.")
    if split:
        dataset = layout.load(split)
    else:
        dataset = _default_dataset(layout, data, settings_of(run) if run else {})
    if run:
        detector = open_model(run, model, option, image_size, device, dataset.classes)
        found = detect_dataset(detector, dataset)
    elif detections:
        found = read_results(detections, dataset)
    if results:
        write_results(results, dataset, found)
        say(f"Wrote {results}.")
    if not len(dataset.labels):
        say(f"The split {dataset.name!r} has no labelled objects, so it has no AP.")

    report = Report(dataset, found)
    if as_json:
        print(json.dumps(report.figures()))
    elif len(dataset.labels):
        report.show()
    if plot:
        report.plot(plot)
        say(f"Wrote {plot}.")


def _default_dataset(layout: "Layout", data: Path, settings: dict[str, Any]) -> "DetectionDataset":
    """Open "val" or an undivided data set, unless the run with `settings` was trained on that."""
    from unihead_models.data.splits import REST, WHOLE

    trained, validated = (
        str(settings.get(key, "")).rpartition(" (")[0] for key in ("train_set", "val_set")
    )
    source = trained.removeprefix(REST)
    held_out = source != trained
    present = source in layout.splits and (held_out or validated in layout.splits)
    if present and not layout.has_val_apart_from(source):
        _, own = layout.load_for_training(source, None if held_out else validated)
        # The labels may have been edited since, or the data set moved.
        in_place = settings.get("data") in (str(data.resolve()), str(layout.path.resolve()))
        if in_place or settings["val_set"] == own.fingerprint():
            return own
    return layout.load(WHOLE if WHOLE in layout.splits else "val")
