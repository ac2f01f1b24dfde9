"""A request to train."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unihead_models.common.checks import check_choice, check_count, short_and_long
from unihead_models.common.choices import (
    Device,
    Format,
    LoggerName,
    Orientation,
    Precision,
    Strength,
)
from unihead_models.data import DataOptions
from unihead_models.deploy.crowding import MAX_DETECTIONS
from unihead_models.detectors.factory import parse_name
from unihead_models.errors import UserError
from unihead_models.training.loggers import check_installed

MAX_PROCESSES = MAX_WORKERS = 128


@dataclass
class Job:
    """The options of `unihead train`. One that is None gets its default from the recipe."""

    model: str
    data: Path
    out: Path
    epochs: int | None = None
    batch_size: int | None = None
    image_size: tuple[int, int] | None = None
    lr: float | None = None
    augment: Strength | None = None
    flip: bool = True
    average: bool | None = None
    patience: int | None = None
    logger: LoggerName | None = None
    weights: Path | None = None
    from_scratch: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    train_split: str | None = None
    val_split: str | None = None
    images: Path | None = None
    format: Format | None = None
    orientation: Orientation | None = None
    keep_crowds: bool = False
    max_detections: int | None = None
    seed: int = 0
    accumulate: int | None = None
    device: Device = "auto"
    processes: int | None = None
    precision: Precision = "auto"
    workers: int | None = None
    compile: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        parse_name(self.model)  # A mistyped name fails before any time goes into the data.
        self.weights = None if self.weights is None else Path(self.weights)
        self.image_size = short_and_long(self.image_size)
        self.precision = str(self.precision)  # type: ignore[assignment]
        self.reading = DataOptions(self.images, self.orientation, self.keep_crowds, self.format)
        for name in ("epochs", "batch_size", "patience", "accumulate"):
            check_count(f"--{name.replace('_', '-')}", getattr(self, name))
        check_count("--max-detections", self.max_detections, high=MAX_DETECTIONS)
        check_count("--seed", self.seed, 0, 2**32 - 1)
        check_count("--processes", self.processes, high=MAX_PROCESSES)
        check_count("--workers", self.workers, 0, MAX_WORKERS)
        check_choice("--augment", self.augment, Strength)
        check_choice("--logger", self.logger, LoggerName)
        check_choice("--device", self.device, Device)
        check_choice("--precision", self.precision, Precision)
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise UserError(f"--lr must be above 0, and is {self.lr}.")
        if self.weights and self.from_scratch:
            raise UserError("Give either --weights or --from-scratch, not both.")
        if self.out.exists() and not self.out.is_dir():
            raise UserError(f"{self.out} is a file, and a run needs a folder.")
        if self.logger:
            check_installed(self.logger)

    def chooses(self, setting: str) -> bool:
        """Tell whether the user gave the value of one of a run's settings."""
        return getattr(self, "lr" if setting == "learning_rate" else setting, None) is not None
