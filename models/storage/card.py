"""What stored weights say about themselves."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unihead_models.data.contrast import RANGE_OF_THE_TYPE
from unihead_models.detectors.base import Detector
from unihead_models.detectors.factory import create_model
from unihead_models.errors import UserError
from unihead_models.storage.seen import SeenImages

FORMAT_VERSION = 2
PAPER_IMAGE_SIZE = (800, 1333)
# The keys that version 2 added, with what version 1 meant.
_ADDED: Any = {"max_detections": None, "pixel_range": RANGE_OF_THE_TYPE, "trained_on": None}


@dataclass(frozen=True)
class ModelCard:
    """What it takes, besides its tensors, to rebuild and use a trained detector."""

    name: str
    classes: list[str]
    image_size: tuple[int, int]  # the short side, and the limit on the long side
    options: dict[str, Any] = field(default_factory=dict)
    max_detections: int | None = None  # None: the family's own
    pixel_range: tuple[float, float] | None = None  # black and white, in images above 8 bits
    seen: SeenImages | None = None
    read_from_version: int = field(default=FORMAT_VERSION, compare=False)

    def build(self, pretrained_backbone: bool = False) -> Detector:
        """Create the detector, untrained, with this card as its `card` and its `classes`."""
        try:
            model = create_model(self.name, len(self.classes), pretrained_backbone, **self.options)
        except (TypeError, ValueError) as error:
            raise UserError(f"Cannot create {self.name}: {error}") from error
        return self.attach(model)

    def attach(self, model: Detector) -> Detector:
        """Return `model` with this card's limit, and with the attributes `card` and `classes`."""
        if self.max_detections:
            model = model.with_limits(self.max_detections)
        vars(model).update(card=self, classes=self.classes)
        return model

    def header(self) -> dict[str, str]:
        """Return the card as a table of strings, which both safetensors and ONNX can hold."""
        return {
            "format_version": str(FORMAT_VERSION),
            "model": self.name,
            "options": json.dumps(self.options),
            "classes": json.dumps(self.classes),
            "image_size": json.dumps(self.image_size),
            "max_detections": json.dumps(self.max_detections),
            "pixel_range": json.dumps(self.pixel_range),
            "trained_on": json.dumps(self.seen and self.seen.to_json()),
        }

    @classmethod
    def from_header(cls, header: Mapping[str, str], source: Path) -> "ModelCard":
        """Undo `header`, of this or any earlier format version."""
        try:
            version = int(header["format_version"])
            if version <= FORMAT_VERSION:
                short, long = map(int, json.loads(header["image_size"]))
                added = (json.loads(header[key]) for key in _ADDED)
                limit, pixels, seen = added if version > 1 else _ADDED.values()
                return cls(
                    header["model"],
                    list(map(str, json.loads(header["classes"]))),
                    (short, long),
                    dict(json.loads(header["options"])),
                    limit and int(limit),
                    pixels and (float(pixels[0]), float(pixels[1])),
                    seen and SeenImages.from_json(seen),
                    version,
                )
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{source} lacks the header that `unihead train` writes.") from error
        raise UserError(
            f"{source} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade unihead-ops."
        )


def card_of(model: Detector) -> ModelCard:
    """Return the card of a model that `load` or `ModelCard.build` made."""
    card = getattr(model, "card", None)
    if not isinstance(card, ModelCard):
        raise UserError(
            "This model has no class names or image size. `save` it with them, and `load` it."
        )
    return card


def with_card(model: Detector, **changes: Any) -> Detector:
    """Return `model` with some fields of its card changed."""
    return replace(card_of(model), **changes).attach(model)
