"""Opens the checkpoints that the papers' authors released."""

import os
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from unihead_models.common.terminal import first_few
from unihead_models.detectors.base import Detector
from unihead_models.detectors.factory import ModelName, create_model, parse_name
from unihead_models.detectors.released_keys import OPTIONAL, ReleasedForm
from unihead_models.errors import UserError
from unihead_models.storage.pickles import read_checkpoint

Checkpoint = str | os.PathLike[str] | Mapping[str, Any]

_KEYS_SHOWN = 8


def load_released(name: str, checkpoint: Checkpoint, **options: Any) -> Detector:
    """Builds a detector, in eval mode, with the authors' weights and their count of classes.

    Args:
        name: As for `create_model`.
        checkpoint: The authors' file, what it holds, or its state dict. No code in it is run.
        options: As for `create_model`. They must describe the model that was saved.

    Raises:
        ValueError: The file is unreadable, or has missing, extra or misshapen entries.
    """
    parts = parse_name(name)
    form = _form(parts)
    released = _read_state(checkpoint)
    if parts.backbone in form.caffe_backbones:
        options = {"caffe_style": True} | options
    options.setdefault("num_classes", _count_classes(parts, released))
    model = create_model(name, **options)

    state, problems = _translate(parts, model.state_dict(), released)
    if problems:
        raise UserError(f"the checkpoint does not fit {name}. " + " ".join(problems))
    model.load_state_dict(state)
    return model.eval()


def _read_state(checkpoint: Checkpoint) -> dict[str, Tensor]:
    content = checkpoint if isinstance(checkpoint, Mapping) else read_checkpoint(checkpoint)
    if isinstance(content, Mapping):
        content = content.get("state_dict", content.get("model", content))
    if not isinstance(content, Mapping) or not all(isinstance(x, Tensor) for x in content.values()):
        came = list(content)[:_KEYS_SHOWN] if isinstance(content, Mapping) else type(content)
        raise UserError(f"expected a state dict, bare or under 'state_dict' or 'model'; got {came}")
    return {key.removeprefix("module."): tensor for key, tensor in content.items()}


def released_keys(name: ModelName, key: str) -> list[str]:
    """The entries of the authors' checkpoint that fill one of ours."""
    return _form(name).keys(key, name.unihead)


def _form(name: ModelName) -> ReleasedForm:
    if name.family.released is None:
        raise UserError(f"the authors released no {name.family.__name__}, so there is none to load")
    return name.family.released


def _count_classes(name: ModelName, released: Mapping[str, Tensor]) -> int:
    (key,) = released_keys(name, f"{_form(name).class_layer}.weight")
    if key not in released or released[key].ndim == 0:
        return 1  # Any count will do for the report of what is missing.
    return name.family.classes_in(len(released[key]))


def _translate(
    name: ModelName, ours: Mapping[str, Tensor], released: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[str]]:
    """Our state dict with the released values, and a sentence for each kind of misfit."""
    state, missing, misshapen, unused = dict(ours), [], [], dict.fromkeys(released)
    for key, tensor in ours.items():
        sources = released_keys(name, key)
        for source in sources:
            unused.pop(source, None)
        # The tower drops axes of length 1, so those do not count.
        expected = (tensor[0] if len(sources) > 1 else tensor).squeeze().shape
        if absent := [source for source in sources if source not in released]:
            missing += [source for source in absent if not OPTIONAL.search(source)]
        elif wrong := [s for s in sources if released[s].squeeze().shape != expected]:
            misshapen += [f"{s} {tuple(released[s].shape)} for {tuple(expected)}" for s in wrong]
        else:
            state[key] = torch.stack([released[s] for s in sources]).reshape(tensor.shape)
            if re.search(r"layers_\d\.downsample", key):
                state[key] = _reorder_merged_patches(state[key])
    extra = [key for key in unused if not OPTIONAL.search(key)]
    kinds = {"Missing": missing, "Unexpected": extra, "Wrong shape": misshapen}
    return state, [
        f"{kind}: {first_few(keys, _KEYS_SHOWN)}." for kind, keys in kinds.items() if keys
    ]


def _reorder_merged_patches(weight: Tensor) -> Tensor:
    """Swin's merged inputs go from the released (channel, dy, dx) to timm's (dx, dy, channel)."""
    return weight.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)
