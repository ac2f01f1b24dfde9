"""The objects found in one image."""

import csv
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from unihead_models.common.drawing import draw_objects
from unihead_models.common.terminal import first_few
from unihead_models.data.masks import Rle, decode_mask
from unihead_models.deploy.sources import Source, as_picture
from unihead_models.errors import UserError

Classes = str | int | Iterable[str | int]


@dataclass(frozen=True)
class Detections:
    """The objects found in one image. Index it as an array: `found[found.scores > 0.5]`."""

    boxes: np.ndarray  # (N, 4), xyxy pixels
    scores: np.ndarray  # (N,)
    labels: np.ndarray  # (N,), indices into `classes`
    classes: Sequence[str]
    masks: list[Rle] | None = None  # COCO's run lengths, which `pycocotools.mask` decodes
    boxes_are_from_masks: bool = False  # as in a results file that gives none
    is_cut_short: bool = False  # The limit on their number was reached, by confident ones alone.
    source: Source | None = field(default=None, repr=False)  # what `predict` was given
    pixel_range: tuple[float, float] | None = field(default=None, repr=False)  # the model's

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Detections":
        rows = np.atleast_1d(np.arange(len(self))[rows])
        masks = None if self.masks is None else [self.masks[row] for row in rows]
        boxes, scores, labels = self.boxes[rows], self.scores[rows], self.labels[rows]
        return replace(self, boxes=boxes, scores=scores, labels=labels, masks=masks)

    @property
    def names(self) -> list[str]:
        """Each object's class name."""
        return [self.classes[label] for label in self.labels]

    def filter(self, threshold: float = 0.0, classes: Classes | None = None) -> "Detections":
        """Return those that score at least `threshold`, and are of one of `classes`."""
        keep = self.scores >= threshold
        if classes is not None:
            keep &= np.isin(self.labels, labels_of(classes, self.classes))
        return self[keep]

    def draw(self, image: Source | None = None) -> Image.Image:
        """Return the image that they were found in, or `image`, with boxes, masks and captions."""
        if (source := self.source if image is None else image) is None:
            raise UserError(
                "These detections did not come from `predict`, so give `draw` an image."
            )
        captions = [f"{n} {score:.2f}" for n, score in zip(self.names, self.scores, strict=True)]
        masks = map(decode_mask, self.masks or ())  # One at a time, since each is the image's size.
        picture = as_picture(source, self.pixel_range)
        return draw_objects(picture, self.boxes.tolist(), self.labels.tolist(), captions, masks)

    def to_json(self) -> list[dict[str, Any]]:
        """Return a record of each object, in the plain values that `json.dumps` takes."""
        return [
            {
                "class": name,
                "label": int(self.labels[row]),
                "score": round(float(self.scores[row]), 4),
                "box": self.boxes[row].round(2).tolist(),
                **({"mask": self.masks[row]} if self.masks else {}),
            }
            for row, name in enumerate(self.names)
        ]

    def with_classes(self, classes: Sequence[str]) -> "Detections":
        """Renumber the labels by name for another class list, and drop the classes it lacks."""
        label_of = {name: label for label, name in enumerate(classes)}
        labels = np.array([label_of.get(name, -1) for name in self.names], np.int64)
        return replace(self, labels=labels, classes=classes)[labels >= 0]


def labels_of(wanted: Classes, classes: Sequence[str]) -> tuple[int, ...]:
    """Look up classes by name or by label. One text may list several names, with commas."""
    if isinstance(wanted, str) and wanted not in classes:
        wanted = next(csv.reader([wanted], skipinitialspace=True), [])
    labels = set()
    for one in [wanted] if isinstance(wanted, str | int | np.integer) else wanted:
        if isinstance(one, str) and (name := unicodedata.normalize("NFC", one).strip()) in classes:
            labels.add(classes.index(name))
        elif isinstance(one, int | np.integer) and 0 <= one < len(classes):
            labels.add(int(one))
        else:
            raise UserError(f"There is no class {one!r}. The classes are {first_few(classes, 20)}.")
    if not labels:
        raise UserError("--classes names no class.")
    return tuple(sorted(labels))
