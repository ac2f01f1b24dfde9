"""Detectors by name."""

import inspect
from typing import Any, Literal, NamedTuple, get_args, get_origin

from unihead_models.backbones.base import BackboneOptions
from unihead_models.backbones.catalog import BACKBONES, create_backbone, is_backbone
from unihead_models.detectors.atss import ATSS
from unihead_models.detectors.base import Detector
from unihead_models.detectors.fcos import FCOS
from unihead_models.detectors.freeanchor import FreeAnchor
from unihead_models.detectors.gfl import GFL, GFLv2
from unihead_models.detectors.rcnn import FasterRCNN, MaskRCNN
from unihead_models.detectors.reppoints import RepPoints
from unihead_models.detectors.retinanet import RetinaNet
from unihead_models.detectors.tsst import TSST, DeformableDETR
from unihead_models.errors import UserError
from unihead_models.parts.layers import prepare_convolutions
from unihead_ops.nn import UniHead

MAX_OPTION = 100  # for counts of blocks and layers, of which the papers use up to 6

FAMILIES: dict[str, type[Detector]] = {
    "retinanet": RetinaNet,
    "freeanchor": FreeAnchor,
    "fcos": FCOS,
    "atss": ATSS,
    "gfl": GFL,
    "gflv2": GFLv2,
    "reppoints": RepPoints,
    "faster_rcnn": FasterRCNN,
    "mask_rcnn": MaskRCNN,
    "tsst": TSST,
    "deformable_detr": DeformableDETR,
}


class ModelName(NamedTuple):
    """The parts of a name such as `atss_unihead_r50`."""

    family: type[Detector]
    unihead: bool
    backbone: str


def list_models() -> list[str]:
    """The names that `create_model` takes. It also takes a timm name in place of the backbone."""
    return [
        f"{prefix}{head}_{backbone}"
        for prefix, family in FAMILIES.items()
        for head in (("_unihead", "") if family.takes_tower else ("",))
        for backbone in BACKBONES
    ]


def parse_name(name: str) -> ModelName:
    """Splits a model's name, or raises an error that says how names are formed."""
    for prefix, family in FAMILIES.items():
        if name.startswith(f"{prefix}_"):
            rest = name.removeprefix(f"{prefix}_")
            unihead = family.takes_tower and rest.startswith("unihead_")
            backbone = rest.removeprefix("unihead_") if unihead else rest
            if is_backbone(backbone):
                return ModelName(family, unihead, backbone)
    raise UserError(
        f"unknown model {name!r}. A name is FAMILY_unihead_BACKBONE, or FAMILY_BACKBONE for the "
        f"baseline head, TSST and Deformable DETR. Families: {', '.join(FAMILIES)}. "
        f"Backbones: {', '.join(BACKBONES)}, or one of timm's"
    )


def create_model(
    name: str, num_classes: int = 80, pretrained_backbone: bool = False, **options: Any
) -> Detector:
    """Builds a detector, in training mode.

    Args:
        name: One of `list_models()`.
        num_classes: With no background class.
        pretrained_backbone: Fetch timm's ImageNet weights. Nothing else reaches the network.
        options: The keywords of `BackboneOptions`, and those of `UniHead` or `TSST`.
    """
    family, unihead, backbone_name = parse_name(name)
    if not _is_a(num_classes, int) or num_classes < 1:
        raise UserError(f"num_classes must be a whole number of at least 1; got {num_classes!r}")
    for_backbone, for_head = _keywords(BackboneOptions), _keywords(UniHead if unihead else family)
    _check_options(name, options, for_head | for_backbone)

    backbone_options = BackboneOptions(**{k: options[k] for k in for_backbone if k in options})
    head_options = {key: options[key] for key in for_head if key in options}
    strides, freezing = family.backbone_strides, family.freezing
    backbone = create_backbone(
        backbone_name, strides, freezing, backbone_options, pretrained_backbone
    )
    if family.takes_tower:
        tower = UniHead(**family.unihead_defaults | head_options) if unihead else None
        head_options = {"tower": tower}
    model = family(backbone, num_classes, **head_options)
    model.name, model.options = name, options
    prepare_convolutions(model)
    return model


def _keywords(builder: Any) -> dict[str, Any]:
    """The optional arguments of a class, with their types. A tower's width is not the user's."""
    arguments = inspect.signature(builder, eval_str=True).parameters.values()
    return {
        argument.name: argument.annotation
        for argument in arguments
        if argument.default is not argument.empty and argument.name != "channels"
    }


def _check_options(name: str, options: dict[str, Any], known: dict[str, Any]) -> None:
    """Options often come from a command line, where `cab=flase` would pass for true."""
    for key, value in options.items():
        if key not in known:
            raise TypeError(f"{name} has no option {key}; its options are {', '.join(known)}")
        if not _is_a(value, known[key]):
            expected = inspect.formatannotation(known[key])
            raise TypeError(f"the option {key} must be {expected}; got {value!r}")
        if _is_a(value, int) and value > MAX_OPTION:
            raise ValueError(f"the option {key} must be at most {MAX_OPTION}; got {value}")


def _is_a(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return value in get_args(annotation)
    if alternatives := get_args(annotation):
        return any(_is_a(value, alternative) for alternative in alternatives)
    if isinstance(value, bool):
        return annotation is bool
    return isinstance(value, int | float if annotation is float else annotation)
