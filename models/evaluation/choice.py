"""Which of a data set's images `unihead eval` scores."""

import numpy as np

from unihead_models.common.terminal import say
from unihead_models.data import DetectionDataset, Layout
from unihead_models.data.splits import WHOLE
from unihead_models.errors import UserError
from unihead_models.storage.seen import SeenImages
from unihead_models.storage.version_1 import Recollection


def default_split(layout: Layout) -> DetectionDataset:
    """Open "val", or all of a data set that has no splits."""
    return layout.load(WHOLE if layout.is_undivided else "val")


def images_for_weights(
    layout: Layout, split: str | None, trained: Recollection, include_trained: bool
) -> DetectionDataset:
    """Open `split`, or the weights' validation set, without the images that they were trained on.

    Those stay if the user asks for them, by `include_trained` or by naming a split of them.
    """
    seen = trained.seen
    if seen is None:
        return layout.load(split) if split else default_split(layout)
    if trained.is_contradicted and not (split or include_trained):
        raise UserError(
            f"{trained.doubt} Pass --split val for the fifth that their release holds out of this "
            "data, which may include some, or name another --split."
        )
    dataset = layout.load(split, seen.fifth_version) if split else None
    is_named = dataset is not None and dataset.part != "fifth"
    if dataset is None or (not is_named and seen.came_from(layout)):
        dataset = _validation_set(layout, seen)
    is_trained = seen.among(dataset)
    if trained.doubt:
        say(f"{trained.doubt} If they were trained on other data, name a --split to score whole.")
    if not is_trained.any():
        if not (is_named or include_trained) and _hides_trained_images(dataset, layout, seen):
            raise UserError(
                f"The weights were trained on some images of {dataset.name}. The files have been "
                "saved again since, so those cannot be told apart. Name another --split, or pass "
                "--include-trained."
            )
        return dataset

    counts = f"{is_trained.sum():,} of the {len(dataset):,} images of {dataset.name}"
    is_training_split = dataset.part == "rest" or dataset.source in (WHOLE, seen.train_split)
    is_asked = include_trained or (is_named and (is_training_split or is_trained.all()))
    # A benchmark may repeat a photograph across its splits, and must score as it did in training.
    if is_asked or dataset.fingerprint() == seen.val_fingerprint:
        say(f"The weights were trained on {counts}, which inflates the scores.")
        return dataset
    if is_trained.all():
        raise UserError(
            f"The weights were trained on {counts}. Name a --split, or pass --include-trained."
        )
    say(f"The weights were trained on {counts}. Those are left out, unless --include-trained.")
    return dataset.subset(np.flatnonzero(~is_trained), f"{dataset.name}, less the training images")


def _hides_trained_images(dataset: DetectionDataset, layout: Layout, seen: SeenImages) -> bool:
    """Tell whether this is a run's tainted validation set, in which no file is known any more."""
    is_own = dataset.source == (seen.val_split or seen.train_split)
    if seen.val_fingerprint or not (is_own and seen.came_from(layout)):
        return False
    return not seen.among(layout.load(seen.train_split)).any()


def _validation_set(layout: Layout, seen: SeenImages) -> DetectionDataset:
    if layout.has_val_apart_from(seen.train_split) or not seen.came_from(layout):
        return default_split(layout)
    _, own = layout.load_for_training(seen.train_split, seen.val_split, seen.fifth_version)
    if own.part == "fifth" and own.fingerprint() != seen.val_fingerprint and seen.among(own).any():
        return layout.load(seen.train_split)  # Renamed images change sides, so look at them all.
    return own
