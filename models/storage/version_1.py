"""What weights of format version 1 were trained on. They do not say, but their run's folder may."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from unihead_models.data import Layout
from unihead_models.data.splits import WHOLE
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.card import card_of
from unihead_models.storage.seen import SeenImages
from unihead_models.storage.settings import Settings, layout_of, settings_beside, version_of
from unihead_models.storage.weights import is_ours, read_card

_FINGERPRINT = re.compile(r"(four fifths of )?(.*) \([0-9a-f]{16}\)", re.DOTALL)


class Recollection(NamedTuple):
    """The training images, as far as they can be told."""

    seen: SeenImages | None
    doubt: str | None = None  # why `seen` may be wrong
    is_contradicted: bool = False  # whether the data is known not to be what the run had


def recall(weights: Path | Detector, layout: Layout) -> Recollection:
    """Return what `weights` were trained on, for using them with the data set `layout`."""
    if isinstance(weights, Detector):  # Its folder is no longer known.
        card = card_of(weights)
        return (
            Recollection(card.seen) if card.read_from_version > 1 else _assume_the_defaults(layout)
        )
    if not is_ours(weights):
        return Recollection(None)
    card = read_card(weights)
    if card.read_from_version > 1:
        return Recollection(card.seen)
    settings = settings_beside(weights)
    train, val = (_FINGERPRINT.fullmatch(str(settings.get(k))) for k in ("train_set", "val_set"))
    is_their_run = (settings.get("model"), settings.get("classes")) == (card.name, card.classes)
    if not (train and val and is_their_run and version_of(settings) == 1):
        return _assume_the_defaults(layout)

    splits = train[2], None if train[1] else val[2]
    own = layout_of(settings)
    for candidate in filter(None, (layout, own)):
        if seen := _divide(candidate, *splits, matching=settings):
            return Recollection(seen)
    if own and own.path.resolve() != layout.path.resolve() and train[2] in own.splits:
        everything = own.load(train[2])  # It has changed, so any of it may have been trained on.
        return Recollection(SeenImages.of(own, everything, everything, 1))
    seen = _divide(layout, *splits)
    if seen is None or seen.val_split:
        return Recollection(seen)
    doubt = "These weights do not list their training images, and their run had other data."
    return Recollection(seen, doubt, is_contradicted=True)


def _assume_the_defaults(layout: Layout) -> Recollection:
    if not layout.is_undivided and layout.resolve("val"):
        return Recollection(None)
    seen = _divide(layout, WHOLE if layout.is_undivided else None, None)
    doubt = (
        "These weights do not list their training images, so they are taken to be the four fifths "
        "of this data set that their release would have trained on."
    )
    return Recollection(seen, doubt if seen else None)


def _divide(
    layout: Layout, train_split: str | None, val_split: str | None, matching: Settings | None = None
) -> SeenImages | None:
    with suppress(UserError):
        train, val = layout.load_for_training(train_split, val_split, version=1)
        # An unchanged fifth shows that the boundary has not moved, whatever else was edited.
        evidence = {"train_set": train} | ({"val_set": val} if val.part == "fifth" else {})
        if not matching or any(
            matching[k] == s.fingerprint(version=1) for k, s in evidence.items()
        ):
            return SeenImages.of(layout, train, val, 1)
    return None
