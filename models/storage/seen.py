"""The images that weights were trained on, which travel with them."""

import base64
import hashlib
import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unihead_models.data import DetectionDataset, Layout

_IDENTITY = np.dtype("<u8")


@dataclass(frozen=True)
class SeenImages:
    """A run's training images by their contents, and how it divided its data set."""

    identities: bytes = field(repr=False)  # sorted, 8 bytes each
    place: str  # a hash of the data set's path, which outlasts edits to its images
    train_split: str
    val_split: str | None  # None: a fifth of `train_split` was held out
    fifth_version: int  # of the rule that chose the fifth
    val_fingerprint: str | None  # None if any of its very files was trained on

    @classmethod
    def of(
        cls, layout: Layout, train: DetectionDataset, val: DetectionDataset, fifth_version: int
    ) -> "SeenImages":
        """Record a run's two sets."""
        return cls(
            np.unique(train.identities()).astype(_IDENTITY).tobytes(),
            _place(layout),
            train.source,
            None if val.part == "fifth" else val.source,
            fifth_version,
            val.fingerprint() if set(train.files).isdisjoint(val.files) else None,
        )

    def after(self, earlier: "SeenImages", val: DetectionDataset) -> "SeenImages":
        """Add the images of the weights that this run, which validates on `val`, started from."""
        both = np.frombuffer(self.identities + earlier.identities, _IDENTITY)
        leaks = (earlier.among(val) & ~self.among(val)).any()
        fingerprint = None if leaks else self.val_fingerprint
        return replace(self, identities=np.unique(both).tobytes(), val_fingerprint=fingerprint)

    def among(self, dataset: DetectionDataset) -> np.ndarray:
        """Tell for each of a data set's images whether it was trained on."""
        return np.isin(dataset.identities(), np.frombuffer(self.identities, _IDENTITY))

    def came_from(self, layout: Layout) -> bool:
        """Tell whether `layout` is the run's data set, though it may have moved or changed."""
        if not {self.train_split, self.val_split} - {None} <= layout.splits.keys():
            return False
        return self.place == _place(layout) or bool(self.among(layout.load(self.train_split)).any())

    def to_json(self) -> dict[str, Any]:
        """Return the record as plain values."""
        return vars(self) | {"identities": base64.b64encode(self.identities).decode()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "SeenImages":
        """Undo `to_json`."""
        fields = fields | {"identities": base64.b64decode(fields["identities"])}
        return cls(**fields)


def _place(layout: Layout) -> str:
    return hashlib.sha256(os.fsencode(layout.path.resolve())).hexdigest()[:16]
