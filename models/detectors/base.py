"""The calling convention that all detectors share."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from unihead_models.backbones.base import Backbone, Freezing
from unihead_models.detectors.released_keys import ReleasedForm
from unihead_models.parts.anchors import SIZE_MULTIPLE
from unihead_models.parts.inputs import ImageBatch, Objects, Target, check_targets, checking_values
from unihead_models.parts.postprocess import Detections, Limits

Losses = dict[str, Tensor]
Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class PaperRecipe:
    """How a family's paper trains it on COCO. The defaults are UniHead's."""

    learning_rate: float = 1e-4
    batch_size: int = 16
    epochs: int = 12
    gradient_clip: float | None = None
    follows_detr: bool = False  # in its crops, weight decay, rate factors and schedule


@dataclass(frozen=True)
class ShortRecipe:
    """How a family's run of few steps departs from its paper's."""

    max_rate_gain: float = 4  # over the paper's rate; more turns training unstable
    # The raised rate is for new layers: it would wipe out learnt features and scatter offsets.
    rate_factors: dict[str, float] = field(
        default_factory=lambda: {"backbone.": 0.5, "offset": 0.1}
    )
    gradient_clip: float = 1.0  # There is no time to recover from one wild batch.
    options: dict[str, Any] = field(default_factory=dict)  # defaults for `create_model`


class Detector(nn.Module):
    """A detector, called as torchvision's are.

    An image is a `(3, H, W)` RGB tensor in [0, 1]. It is normalised and padded, but not resized.
    Boxes are `xyxy` pixels, and labels run from 0, with no background class.

    Attributes:
        name, num_classes, options: `create_model(name, num_classes, **options)` rebuilds it.
        needs_masks: Whether targets must have `masks`.
        limits: How many detections it reports, and how weak. `with_limits` changes them.
    """

    backbone_strides: ClassVar[tuple[int, ...]] = (8, 16, 32)
    freezing: ClassVar[Freezing] = Freezing()
    size_multiple: ClassVar[int] = SIZE_MULTIPLE
    needs_masks: ClassVar[bool] = False
    exports_to_onnx: ClassVar[bool] = True
    paper_recipe: ClassVar[PaperRecipe] = PaperRecipe()
    short_recipe: ClassVar[ShortRecipe] = ShortRecipe()
    takes_tower: ClassVar[bool] = True  # as its third argument, in place of options of its own
    # UniHead's options, where this family departs from the tower's own defaults.
    unihead_defaults: ClassVar[dict[str, Any]] = {}
    released: ClassVar[ReleasedForm | None] = None  # None: the authors released no checkpoint

    name: str
    options: dict[str, Any]
    limits = Limits()

    def __init__(self, backbone: Backbone, num_classes: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.num_classes = num_classes

    @classmethod
    def classes_in(cls, outputs: int) -> int:
        """The number of classes for which the class layer has that many outputs."""
        return outputs

    def forward(
        self, images: Sequence[Tensor], targets: Sequence[Target] | None = None
    ) -> Losses | list[Detections]:
        """In training, the weighted losses. In eval mode, each image's detections, best first."""
        batch = self.pack(images)
        if not self.training:
            return self.detections(batch)
        check_targets(targets, batch, self.needs_masks)
        assert targets is not None
        with checking_values(targets, self.num_classes):
            objects = Objects.pack(targets, self.num_classes, batch.pixels.device)
            return self.losses(batch, objects, targets)

    def with_limits(
        self, max_detections: int | None = None, min_score: float | None = None, **others: Any
    ) -> "Detector":
        """The same layers, as a detector that reports more or less. This one is left as it is.

        The arguments are fields of `Limits`, and None leaves one as it was.
        """
        changes = {"max_detections": max_detections, "min_score": min_score, **others}
        limited = sharing_layers(self)
        limited.limits = replace(self.limits, **{k: v for k, v in changes.items() if v is not None})
        return limited

    def ease_start(self) -> None:
        """Changes initial values, where the paper's would cost a short run too many steps."""

    def adapt_to_short_run(self) -> None:
        """Changes how the losses are weighted, where the paper's way needs a long run."""

    def with_lazy_masks(self) -> "Detector":
        """The same layers, as a detector that makes each row of `masks` only when it is read."""
        return self

    def detect(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One image's boxes, scores and labels: tensors in and out, for export."""
        (found,) = self.detections(self.pack([image]))
        return found["boxes"], found["scores"], found["labels"]

    def pack(self, images: Sequence[Tensor]) -> ImageBatch:
        """Checks, normalises and pads images, in the type of the weights."""
        multiple = max(self.size_multiple, self.backbone.size_multiple)
        dtype = next(self.backbone.parameters()).dtype
        return ImageBatch.pack(images, self.backbone.normalization, multiple, dtype)

    def predict(self, batch: ImageBatch) -> Any:
        """The network's raw outputs, before any assignment or post-processing."""
        raise NotImplementedError

    def losses(self, batch: ImageBatch, objects: Objects, targets: Sequence[Target]) -> Losses:
        """The weighted losses, in float32."""
        raise NotImplementedError

    def detections(self, batch: ImageBatch) -> list[Detections]:
        """Each image's detections, in float32."""
        raise NotImplementedError


def sharing_layers(module: Module) -> Module:
    """A copy whose settings and children can be replaced without touching `module`."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    return twin


def full_precision(tensor: Tensor) -> AbstractContextManager:
    """Suspends autocast on this tensor's device."""
    device = tensor.device.type
    available = torch.amp.is_autocast_available(device)
    return torch.autocast(device, enabled=False) if available else nullcontext()
