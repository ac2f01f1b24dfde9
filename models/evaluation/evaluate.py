"""`unihead eval`: from a detector or a results file to scores and plots."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

from unihead_models.common.choices import Device, Format, Orientation
from unihead_models.common.drawing import check_picture_suffix
from unihead_models.common.plotting import check_plot_path
from unihead_models.common.terminal import say
from unihead_models.data import DataOptions, DetectionDataset, Layout, find_layout
from unihead_models.data.summary import check_picture_path
from unihead_models.deploy import crowding
from unihead_models.deploy.controls import Controls
from unihead_models.deploy.detections import Classes, Detections, labels_of
from unihead_models.deploy.inference import evaluating
from unihead_models.deploy.opening import open_model
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.evaluation import mistakes
from unihead_models.evaluation import results as results_files
from unihead_models.evaluation.choice import images_for_weights
from unihead_models.evaluation.detect import detect_dataset
from unihead_models.evaluation.report import Report
from unihead_models.storage.card import card_of, with_card
from unihead_models.storage.version_1 import recall


@dataclass
class Request:
    """The options of `unihead eval`."""

    run: Path | Detector | None
    data: Path
    split: str | None = None
    include_trained: bool = False
    detections: Path | None = None
    results: Path | None = None
    plot: Path | None = None
    confusion: Path | None = None
    worst: Path | None = None
    threshold: float | None = None
    nms_iou: float | None = None
    max_detections: int | None = None
    classes: Classes | None = None
    images: Path | None = None
    format: Format | None = None
    orientation: Orientation | None = None
    keep_crowds: bool = False
    model: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    image_size: tuple[int, int] | None = None
    device: Device = "auto"

    def __post_init__(self) -> None:
        for name in ("run", "data", "detections", "results", "plot", "confusion", "worst"):
            if isinstance(value := getattr(self, name), str | PathLike):
                setattr(self, name, Path(value))
        if (self.run is None) == (self.detections is None):
            raise UserError("Give either a RUN or --detections RESULTS.json.")
        if self.detections and self.nms_iou is not None:
            raise UserError("--nms-iou is for a RUN. A results file has been through NMS already.")
        self.controls = Controls(self.threshold, self.nms_iou, self.max_detections, self.classes)
        self.reading = DataOptions(self.images, self.orientation, self.keep_crowds, self.format)


def evaluate(
    detector_or_run: Detector | str | PathLike[str] | None,
    data: str | PathLike[str],
    split: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Return the scores that `unihead eval --json` prints.

    `options` are the command's, which `Request` lists.
    """
    run = Path(detector_or_run) if isinstance(detector_or_run, str | PathLike) else detector_or_run
    return score(Request(run, Path(data), split, **options)).figures()


def score(request: Request, present: Callable[[Report], None] = lambda _: None) -> Report:
    """Score, and write the files asked for. `present` gets the scores even if writing fails."""
    layout = find_layout(request.data, request.reading)
    _check_outputs(request, layout)
    say(f"Found {layout}.")
    if request.run is not None:
        trained = recall(request.run, layout)
        dataset = images_for_weights(layout, request.split, trained, request.include_trained)
    elif request.detections:
        dataset = results_files.images_for_results(request.detections, layout, request.split)
    crowd = dataset.most_objects()
    limit = request.max_detections or crowding.limit_for(crowd) or crowding.COCO_LIMIT
    for note in filter(None, (*dataset.notes, crowding.describe(crowd, limit))):
        say(note)
    labels = None if request.classes is None else labels_of(request.classes, dataset.classes)
    if request.run is not None:
        found = _detect(request.run, request, dataset, labels)
    elif request.detections:
        found = results_files.read_results(request.detections, dataset)
    if request.threshold or labels:
        found = [image.filter(request.threshold or 0, labels) for image in found]
    if not len(dataset.labels):
        say(f"The split {dataset.name!r} has no labelled objects, so it has no AP.")

    try:
        if request.results:
            results_files.write_results(request.results, dataset, found)
            say(f"Wrote {request.results}.")
    finally:  # A full disk must not cost the scores as well.
        present(report := Report(dataset, found, limit, labels))
    if request.plot:
        report.plot(request.plot)
    if request.confusion:
        mistakes.plot_confusion(report.outcomes, request.confusion)
    if request.worst:
        mistakes.draw_worst(report.outcomes, request.worst)
    for picture in filter(None, (request.plot, request.confusion, request.worst)):
        say(f"Wrote {picture}.")
    return report


def _check_outputs(request: Request, layout: Layout) -> None:
    plots = list(filter(None, (request.plot, request.confusion)))
    pictures = [*plots, *filter(None, [request.worst])]
    for plot in plots:
        check_plot_path(plot)
    if request.worst:
        check_picture_suffix(request.worst)
    for picture in pictures:
        check_picture_path(picture, layout)
    if len({picture.resolve() for picture in pictures}) < len(pictures):
        raise UserError("--plot, --confusion and --worst each need a file of their own.")
    if request.results:
        results_files.check_results_path(request.results)
        if request.detections and request.results.resolve() == request.detections.resolve():
            raise UserError(f"--results would replace {request.detections}, which is being scored.")


def _detect(
    run: Path | Detector,
    request: Request,
    dataset: DetectionDataset,
    labels: tuple[int, ...] | None,
) -> list[Detections]:
    model = open_model(
        run, request.model, request.options, request.image_size, request.device, dataset.classes
    )
    room = max(card_of(model).max_detections or 0, crowding.limit_for(dataset.most_objects()) or 0)
    model = with_card(model, max_detections=request.max_detections or room or None)
    names = labels and [dataset.classes[label] for label in labels]
    model = replace(request.controls, classes=names).limit(model)
    with evaluating(model):
        return detect_dataset(model, dataset)
