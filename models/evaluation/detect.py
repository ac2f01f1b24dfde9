"""Running a model over a data set, for validation and for `unihead eval`."""

from collections.abc import Iterator, Sequence

from unihead_models.common.devices import default_workers
from unihead_models.common.terminal import first_few, progress_bar, say
from unihead_models.data.dataset import DetectionDataset
from unihead_models.data.loading import scoring_loader
from unihead_models.deploy.detections import Detections
from unihead_models.deploy.inference import detect
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.card import card_of


def detect_dataset(model: Detector, dataset: DetectionDataset) -> list[Detections]:
    """Return the detections of every image, showing progress."""
    if unknown := unknown_classes(card_of(model).classes, dataset):
        say(f"Classes that the model does not know, and that score 0: {', '.join(unknown)}.")
    dataset.pixel_range = card_of(model).pixel_range or dataset.pixel_range
    dataset.check_headers()
    workers = default_workers(next(model.parameters()).device)
    found = detect_images(model, dataset, range(len(dataset)), workers)
    with progress_bar() as progress:
        return list(progress.track(found, len(dataset), description="Detecting"))


def detect_images(
    model: Detector, dataset: DetectionDataset, indices: Sequence[int], workers: int
) -> Iterator[Detections]:
    """Yield the detections of each image in `indices`, labelled with the data set's classes."""
    device = next(model.parameters()).device
    for batch in scoring_loader(dataset, card_of(model).image_size, indices, workers, device):
        if batch.problem:
            raise UserError(batch.problem)
        (found,) = detect(model, batch.images, [dataset.size(batch.indices[0])])
        yield found.with_classes(dataset.classes)


def unknown_classes(known: Sequence[str], dataset: DetectionDataset) -> list[str]:
    """Return the classes that occur in a data set and not in `known`. Raise if none matches."""
    if not set(known) & set(dataset.classes):
        raise UserError(
            f"Classes are matched by name, and the model's ({first_few(known)}) have none in "
            f"common with those of {dataset.name!r} ({first_few(dataset.classes)})."
        )
    counts = zip(dataset.classes, dataset.class_counts(), strict=True)
    return [name for name, count in counts if count and name not in known]
