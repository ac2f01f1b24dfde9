"""Stored weights: a safetensors file whose header says how to rebuild the model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor, nn

from unihead_models.errors import UserError
from unihead_models.factory import create_model
from unihead_models.files import write_bytes
from unihead_models.released import load_released

FORMAT_VERSION = 1
BEST_WEIGHTS = "best.safetensors"
LAST_WEIGHTS = "last.safetensors"
PAPER_IMAGE_SIZE = (800, 1333)


@dataclass(frozen=True)
class ModelCard:
    """What it takes, besides its tensors, to rebuild and use a trained detector."""

    name: str
    classes: list[str]
    image_size: tuple[int, int]  # the short side, and the limit on the long side
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, pretrained_backbone: bool = False) -> nn.Module:
        """Create the detector, untrained, with this card as its `card` and its `classes`."""
        try:
            model = create_model(self.name, len(self.classes), pretrained_backbone, **self.options)
        except (TypeError, ValueError) as error:
            raise UserError(f"Cannot create {self.name}: {error}") from error
        return self.attach(model)

    def attach(self, model: nn.Module) -> nn.Module:
        """Give `model` the attributes `card` and `classes`, and return it."""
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
        }


def card_of(model: nn.Module) -> ModelCard:
    """Return the card of a model that `load` or `ModelCard.build` made."""
    card = getattr(model, "card", None)
    if not isinstance(card, ModelCard):
        raise UserError("This model has no class names or image size. Open it with `load`.")
    return card


def save(model: nn.Module, path: Path) -> None:
    """Write a model's weights and card, in one step."""
    tensors = {key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()}
    write_bytes(path, safetensors.torch.save(tensors, card_of(model).header()))


def load(run_or_weights: str | PathLike[str]) -> nn.Module:
    """Open a weights file, or a run's best weights, as a detector in eval mode on the CPU.

    The detector's `classes` are its class names, and its `card` is a `ModelCard`.
    """
    path = weights_file(Path(run_or_weights))
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            card = _read_card(file.metadata() or {}, path)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). The papers' released "
            "checkpoints are opened by naming their model, with --model or load_released."
        ) from error
    model = card.build()
    copy_weights(tensors, model, path)
    return model.eval()


def weights_file(path: Path) -> Path:
    """Return the file that a path stands for: itself, or a run's best weights."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    if not path.is_dir():
        return path
    if not (path / BEST_WEIGHTS).exists():
        raise UserError(f"{path} has no {BEST_WEIGHTS}: it is not a run with a finished epoch.")
    return path / BEST_WEIGHTS


def is_ours(path: Path) -> bool:
    """Tell a run or our weights file from a checkpoint of the authors'."""
    return path.is_dir() or path.suffix == ".safetensors"


def load_checkpoint(
    path: Path, name: str, options: Mapping[str, Any], own_classes: Sequence[str] = ()
) -> nn.Module:
    """Open a run, our weights file, or the authors' checkpoint of the model `name`.

    The authors' files hold no class names. They get COCO's, or else `own_classes` if as many.
    """
    if is_ours(path) or not path.exists():
        ours = load(path)
        if card_of(ours).name != name:
            raise UserError(f"{path} holds a {card_of(ours).name}, not a {name}.")
        return ours
    try:
        model = load_released(name, path, **options)
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot open {path} as {name}: {error}") from error
    classes = _released_classes(model.num_classes, own_classes)
    return ModelCard(name, classes, PAPER_IMAGE_SIZE, model.options).attach(model).eval()


def copy_weights(tensors: Mapping[str, Tensor], model: nn.Module, source: Path) -> None:
    """Load `tensors` into `model`. A key that is missing, left over or misshapen is an error."""
    own = model.state_dict()
    faults = {
        "missing": own.keys() - tensors.keys(),
        "left over": tensors.keys() - own.keys(),
        "of another shape": {k for k in own if k in tensors and own[k].shape != tensors[k].shape},
    }
    found = [f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in faults.items() if keys]
    if found:
        raise UserError(
            f"The tensors in {source} do not fit {card_of(model).name}: {'; '.join(found)}."
        )
    model.load_state_dict(tensors)


def _read_card(header: dict[str, str], path: Path) -> ModelCard:
    try:
        version = int(header["format_version"])
        if version <= FORMAT_VERSION:
            short, long = map(int, json.loads(header["image_size"]))
            classes = list(map(str, json.loads(header["classes"])))
            options = dict(json.loads(header["options"]))
            return ModelCard(header["model"], classes, (short, long), options)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} lacks the header that `unihead train` writes.") from error
    raise UserError(
        f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade unihead-ops."
    )


def _released_classes(count: int, own_classes: Sequence[str]) -> list[str]:
    from torchvision.models.detection import RetinaNet_ResNet50_FPN_Weights

    # Indexed by COCO's category ids, as TSST is, with placeholders for the 11 unused ones.
    by_id = RetinaNet_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    dense = [name for name in by_id[1:] if name != "N/A"]
    numbered = [f"class {label}" for label in range(count)]
    return next(list(n) for n in (by_id, dense, own_classes, numbered) if len(n) == count)
