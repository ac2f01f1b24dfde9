"""Backbones by name."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch

from unihead_models.backbones.base import Backbone, BackboneOptions, Freezing
from unihead_models.backbones.resnet import ResNet
from unihead_models.backbones.swin import Swin


class _Entry(NamedTuple):
    kind: type[Backbone]
    architecture: str
    tag: str | None = None
    drop_path: float | None = None


BACKBONES = {
    "r18": _Entry(ResNet, "resnet18", "tv_in1k"),
    "r50": _Entry(ResNet, "resnet50", "tv_in1k"),
    "r101": _Entry(ResNet, "resnet101", "tv_in1k"),
    "x101_64x4d": _Entry(ResNet, "resnext101_64x4d", "tv_in1k"),
    "swin_t": _Entry(Swin, "swin_tiny_patch4_window7_224", "ms_in1k", 0.2),
    "swin_b": _Entry(Swin, "swin_base_patch4_window12_384", "ms_in22k", 0.3),
}
_TRIAL_SIZE = (160, 224)  # An odd number of cells each way, at a stride of 32.


def is_backbone(name: str) -> bool:
    """Whether `name` is one of `BACKBONES` or one of timm's."""
    return name in BACKBONES or timm.is_model(name)


def backbone_class(name: str) -> type[Backbone]:
    """The class that `create_backbone` builds for `name`."""
    return _find(name).kind


def _find(name: str) -> _Entry:
    if name in BACKBONES:
        return BACKBONES[name]
    architecture, _, tag = name.partition(".")
    is_swin = timm.models.is_model_in_modules(architecture, ["swin_transformer"])
    is_resnet = timm.models.is_model_in_modules(architecture, ["resnet"])
    return _Entry(Swin if is_swin else ResNet if is_resnet else Backbone, architecture, tag or None)


def create_backbone(
    name: str,
    strides: Sequence[int],
    freezing: Freezing,
    options: BackboneOptions,
    pretrained: bool = False,
) -> Backbone:
    """Builds a backbone. Only `pretrained` reaches the network."""
    entry = _find(name)
    if options.caffe_style and (entry.kind is not ResNet or pretrained):
        raise ValueError("caffe_style needs a ResNet, and timm's pretrained weights do not fit it")
    tag = options.backbone_tag or entry.tag
    timm_name = f"{entry.architecture}.{tag}" if tag else entry.architecture
    if tag and timm_name not in (known := timm.list_pretrained(f"{entry.architecture}.*")):
        tags = ", ".join(weights.partition(".")[2] for weights in known) or "none"
        raise ValueError(f"{entry.architecture} has no weights tagged {tag!r}; its tags: {tags}")

    timm_options: dict[str, Any] = {}
    drop_path = entry.drop_path if options.drop_path is None else options.drop_path
    if drop_path is not None:
        if not 0 <= drop_path < 1:
            raise ValueError(f"drop_path must be at least 0 and below 1; got {drop_path}")
        timm_options["drop_path_rate"] = drop_path
    config = timm.get_pretrained_cfg(timm_name)
    if entry.kind is Backbone and config is not None and config.fixed_input_size:
        timm_options["dynamic_img_size"] = True
    with torch.inference_mode(False):  # The trial needs gradients.
        try:
            backbone = entry.kind(timm_name, strides, pretrained, **timm_options)
        except (AssertionError, IndexError, TypeError) as error:
            if "dynamic_img_size" in str(error):
                message = f"timm's {name} takes one image size only; a detector needs any"
                raise ValueError(message) from None
            raise _unfit(name, f"building it fails with {error!r}") from error
        if name not in BACKBONES:
            backbone.idle_parameters = _try_out(name, backbone)

    if options.caffe_style and isinstance(backbone, ResNet):
        backbone.make_caffe_style()
    if options.freeze_backbone:
        backbone.freeze(freezing)
    return backbone


def _try_out(name: str, backbone: Backbone) -> tuple[str, ...]:
    """Raises unless a training step works. Returns the parameters that get no gradient."""
    trial = copy.deepcopy(backbone)  # A step changes running statistics, and fills caches.
    sample = next(trial.parameters())
    pixels = sample.new_zeros(2, 3, *_TRIAL_SIZE)
    try:
        with torch.random.fork_rng([sample.device] if sample.is_cuda else []), torch.enable_grad():
            maps = trial(pixels)
            torch.stack([x.sum() for x in maps]).sum().backward()
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        raise _unfit(name, f"an image of {_TRIAL_SIZE} fails with {error!r}") from error
    for x, stride in zip(maps, trial.strides, strict=True):
        if x.shape[2:] != tuple(side // stride for side in _TRIAL_SIZE):
            raise _unfit(name, "its feature maps do not cover the image, as it does not pad")
    return tuple(key for key, p in trial.named_parameters() if p.requires_grad and p.grad is None)


def _unfit(name: str, reason: str) -> ValueError:
    return ValueError(f"timm's {name} cannot be a detector's backbone: {reason}")
