"""Backbones by name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import timm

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


def is_backbone(name: str) -> bool:
    """Whether `name` is one of `BACKBONES` or one of timm's."""
    return name in BACKBONES or timm.is_model(name)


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
    try:
        backbone = entry.kind(timm_name, strides, pretrained, **timm_options)
    except TypeError as error:
        if "dynamic_img_size" not in str(error):
            raise
        raise ValueError(f"timm's {name} takes one image size only; a detector needs any") from None

    if options.caffe_style and isinstance(backbone, ResNet):
        backbone.make_caffe_style()
    if options.freeze_backbone:
        backbone.freeze(freezing)
    return backbone
