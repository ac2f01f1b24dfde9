"""A request to train."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unihead_models.data import DataOptions


@dataclass(frozen=True)
class Job:
    """What the user asked for. A field that is None gets its default from the recipe."""

    model: str
    data: Path
    out: Path
    reading: DataOptions = field(default_factory=DataOptions)
    train_split: str | None = None
    val_split: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    weights: Path | None = None
    from_scratch: bool = False
    epochs: int | None = None
    batch_size: int | None = None
    accumulate: int | None = None
    image_size: tuple[int, int] | None = None
    learning_rate: float | None = None
    max_detections: int | None = None
    seed: int = 0
    overwrite: bool = False
