"""Stored weights: a safetensors file whose header says how to rebuild the model."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from unihead_models.common.checks import short_and_long
from unihead_models.common.files import write_bytes
from unihead_models.data.records import class_name
from unihead_models.detectors.base import Detector
from unihead_models.errors import UserError
from unihead_models.storage.card import PAPER_IMAGE_SIZE, ModelCard, card_of
from unihead_models.storage.released import load_released

BEST_WEIGHTS = "best.safetensors"
LAST_WEIGHTS = "last.safetensors"
_CHECKSUM = "sha256"
_IMPLAUSIBLE = 1e20  # One in four random float32 values is larger.


def save(
    detector: Detector,
    path: str | PathLike[str],
    classes: Sequence[str] | None = None,
    image_size: tuple[int, int] | None = None,
) -> None:
    """Write a detector from `create_model` or `load` as a weights file, for `load` to open.

    Args:
        classes: The name of each label.
        image_size: The short side of its training images, and the limit on their long side.
            A detector from `load` knows both already.
    """
    for wrapped in ("_orig_mod", "module", "_orig_mod"):  # by torch.compile and by DDP
        detector = getattr(detector, wrapped, detector)
    if not isinstance(detector, Detector):
        raise UserError(
            f"save takes a detector from `create_model`; got {type(detector).__name__}."
        )
    card = getattr(detector, "card", None)
    classes = card.classes if card and classes is None else classes
    sides = short_and_long(image_size) or (card and card.image_size)
    if classes is None or sides is None:
        raise UserError("This detector was not opened with `load`, so give classes and image_size.")
    names = [] if isinstance(classes, str | Mapping) else list(map(class_name, classes))
    if not len(names) == len(set(names)) == detector.num_classes:
        raise UserError(
            f"classes must be a list of {detector.num_classes} different names, one for each "
            f"label, with no background; got {classes!r}."
        )
    card = card or ModelCard(detector.name, names, sides, detector.options)
    with torch.random.fork_rng([]):  # The caller may be in the middle of training.
        rebuilt = replace(card, classes=names, image_size=sides).build()
    # This refuses replaced layers now, rather than when the file is opened.
    copy_weights(detector.state_dict(), rebuilt, "the detector")
    write(rebuilt, Path(path))


def write(model: Detector, path: Path) -> None:
    """Write a model's weights and card, in one step."""
    tensors = {key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()}
    header = card_of(model).header()
    header[_CHECKSUM] = _checksum(tensors, header)
    write_bytes(path, safetensors.torch.save(tensors, header))


def load(run_or_weights: str | PathLike[str]) -> Detector:
    """Open a weights file, or a run's best weights, as a detector in eval mode on the CPU.

    The detector's `classes` are its class names, and its `card` is a `ModelCard`.
    """
    path = weights_file(Path(run_or_weights))
    with _opened(path) as file:
        header = file.metadata() or {}
        card = ModelCard.from_header(header, path)
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    has_checksum = card.read_from_version > 1 or _CHECKSUM in header
    if has_checksum and header.get(_CHECKSUM) != _checksum(tensors, header):
        raise _damaged(path, "its contents do not match its checksum")
    model = card.build()
    if not has_checksum:
        _check_plausible(tensors, model, path)
    copy_weights(tensors, model, path)
    return model.eval()


def read_card(run_or_weights: Path) -> ModelCard:
    """Return the card of stored weights, without reading their tensors."""
    path = weights_file(run_or_weights)
    with _opened(path) as file:
        return ModelCard.from_header(file.metadata() or {}, path)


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
    if not path.is_file() or path.suffix == ".safetensors":
        return True
    with path.open("rb") as file:  # A copy may have any name. Its header is JSON, after a length.
        return file.read(10)[8:] == b'{"'


def load_checkpoint(
    path: Path, name: str, options: Mapping[str, Any], own_classes: Sequence[str] = ()
) -> Detector:
    """Open a run, our weights file, or the authors' checkpoint of the model `name`.

    The authors' files hold no class names. They get COCO's, or else `own_classes` if as many.
    """
    if is_ours(path):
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


def copy_weights(tensors: Mapping[str, Tensor], model: Detector, source: Path | str) -> None:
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


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(
            f"{path} is not a whole safetensors file ({error}). The papers' released "
            "checkpoints are opened by naming their model, with --model or load_released."
        ) from error


def _checksum(tensors: Mapping[str, Tensor], header: Mapping[str, str]) -> str:
    fields = sorted(item for item in header.items() if item[0] != _CHECKSUM)
    digest = hashlib.sha256(json.dumps(fields).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_plausible(tensors: Mapping[str, Tensor], untrained: Detector, path: Path) -> None:
    """Without a checksum, look for what a failed copy leaves and training never does."""
    for key, initial in untrained.state_dict().items():
        tensor = tensors.get(key, initial)
        if not (tensor.float().abs() < _IMPLAUSIBLE).all():
            raise _damaged(path, f"{key} holds NaN or huge values")
        if initial.ndim > 1 and initial.any() and not tensor.any():
            raise _damaged(path, f"{key} holds only zeros")


def _damaged(path: Path, sign: str) -> UserError:
    return UserError(f"{path} is damaged: {sign}. Copy or download it again.")


def _released_classes(count: int, own_classes: Sequence[str]) -> list[str]:
    from torchvision.models.detection import RetinaNet_ResNet50_FPN_Weights

    # Indexed by COCO's category ids, as TSST is, with placeholders for the 11 unused ones.
    by_id = RetinaNet_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    dense = [name for name in by_id[1:] if name != "N/A"]
    numbered = [f"class {label}" for label in range(count)]
    return next(list(n) for n in (by_id, dense, own_classes, numbered) if len(n) == count)
