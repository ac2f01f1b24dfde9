"""Choosing among a data set's splits."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from unihead_models.common.files import no_garbage_collection
from unihead_models.data.dataset import DetectionDataset
from unihead_models.data.fifth import hold_out_fifth
from unihead_models.data.options import DataOptions
from unihead_models.data.survey import Reader, Survey
from unihead_models.errors import UserError

WHOLE = "all"  # The one split of a data set that names none.
_VALIDATION_NAMES = ("val", "valid", "validation")
_TRAINING_NAMES = ("train", "training")


@dataclass(frozen=True)
class Layout:
    """A data set that was found on disk. Its annotations are read when a split is loaded."""

    path: Path
    kind: str
    splits: dict[str, Reader]
    options: DataOptions = DataOptions()  # noqa: RUF009

    def __post_init__(self) -> None:
        if list(self.splits) == ["default"]:  # CVAT's name for an undivided data set.
            self.splits[WHOLE] = self.splits["default"]

    def __str__(self) -> str:
        found = "no splits" if list(self.splits) == [WHOLE] else f"splits {', '.join(self.splits)}"
        return f"{self.kind} in {self.path}, with {found}"

    @property
    def is_undivided(self) -> bool:
        """Whether all the images are in one split."""
        return WHOLE in self.splits

    def resolve(self, split: str) -> str | None:
        """Return the data set's own name for `split`: "val" finds "val2017" or "valid"."""
        if split in self.splits:
            return split
        known = (names for names in (_VALIDATION_NAMES, _TRAINING_NAMES) if split in names)
        spellings = next(known, (re.escape(split),))
        for ending in (r"[_-]?\d*", r"([^a-z].*)"):
            pattern = re.compile(f"({'|'.join(spellings)}){ending}", re.IGNORECASE)
            matches = [name for name in self.splits if pattern.fullmatch(name)]
            if len(matches) > 1:
                raise UserError(f"The split {split!r} could be {' or '.join(matches)}. Name one.")
            if matches:
                return matches[0]
        return None

    @no_garbage_collection()
    def load(self, split: str, version: int = 2) -> DetectionDataset:
        """Open a split. A missing "train" or "val" is that side of the held-out fifth."""
        if name := self.resolve(split):
            return DetectionDataset(self._survey.read(name), name, name)
        if split != "train" and split not in _VALIDATION_NAMES:
            raise self._no_such(split)
        train, val = self.load_for_training(version=version)
        return train if split == "train" else val

    @no_garbage_collection()
    def load_for_training(
        self, train_split: str | None = None, val_split: str | None = None, version: int = 2
    ) -> tuple[DetectionDataset, DetectionDataset]:
        """Open the training and validation sets, holding out a fifth if there is no second one.

        `version` is that of the rule which chooses the fifth. A run keeps the one that it began on.
        """
        for split in (train_split, val_split):
            if split and not self.resolve(split):
                raise self._no_such(split)
        source = self.resolve(train_split or "train") or self.resolve("trainval")
        if not (source := source or self.resolve(WHOLE)):
            raise self._no_such("train")
        if val_split or self.has_val_apart_from(source):
            return self.load(source), self.load(val_split or "val")
        rest, fifth = hold_out_fifth(self._survey.read(source), version)
        whole = "the images" if source == WHOLE else source
        return (
            DetectionDataset(rest, f"four fifths of {whole}", source, "rest"),
            DetectionDataset(fifth, f"a fixed fifth held out of {whole}", source, "fifth"),
        )

    def has_val_apart_from(self, train: str) -> bool:
        """Tell whether there is a validation split that, by its name, does not overlap `train`."""
        val = self.resolve("val")
        return val not in (None, train) and train != WHOLE and "trainval" not in train.lower()

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self.splits, self.options)

    def _no_such(self, split: str) -> UserError:
        return UserError(f"There is no split {split!r}. Found {self}.")
