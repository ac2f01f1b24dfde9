"""Faster R-CNN and Mask R-CNN: torchvision's two stages, on our backbones and inputs."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.ops.poolers import LevelMapper

from unihead_models.backbones import Backbone
from unihead_models.detectors.base import Detector, Losses
from unihead_models.inputs import ImageBatch, Objects, Target
from unihead_models.layers import WIDTH, head_conv
from unihead_models.necks import FeaturePyramid
from unihead_models.postprocess import Detections

_ANCHOR_SIDES = (32, 64, 128, 256, 512)
_ANCHOR_RATIOS = (0.5, 1.0, 2.0)
_RPN_WIDTH = 128


class UniHeadRPNHead(nn.Module):
    """A 1×1 reduction and a narrow tower, in place of the RPN's 3×3 convolution."""

    def __init__(self, tower: nn.Module, channels: int) -> None:
        super().__init__()
        self.reduction = head_conv(channels, kernel=1)
        self.tower = tower
        self.objectness_predictor = head_conv(len(_ANCHOR_RATIOS), kernel=1, inputs=channels)
        self.box_predictor = head_conv(4 * len(_ANCHOR_RATIOS), kernel=1, inputs=channels)

    def forward(self, levels: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        class_features, box_features = self.tower([self.reduction(x) for x in levels])
        objectness = [self.objectness_predictor(x) for x in class_features]
        return objectness, [self.box_predictor(x) for x in box_features]


class _Float32Anchors(AnchorGenerator):
    """torchvision's anchors take the features' type, and bfloat16 cannot count past 256."""

    def forward(self, images: ImageList, levels: list[Tensor]) -> list[Tensor]:
        return super().forward(images, [x[:0].float() for x in levels])


class FasterRCNN(Detector):
    """Ren et al., "Faster R-CNN", with a feature pyramid and torchvision's settings.

    Args:
        tower: UniHead for the RPN. `None` keeps torchvision's convolution.
    """

    backbone_strides = (4, 8, 16, 32)
    unihead_defaults: ClassVar[dict[str, Any]] = {
        "channels": _RPN_WIDTH,
        "num_dat": 1,
        "num_cit": 1,
    }

    def __init__(self, backbone: Backbone, num_classes: int, tower: nn.Module | None) -> None:
        super().__init__(backbone, num_classes)
        self.neck = FeaturePyramid(backbone.channels, p6_from=None)
        # torchvision assembles both stages with its defaults; its transform is not needed.
        assembled = (detection.MaskRCNN if self.needs_masks else detection.FasterRCNN)(
            self.neck,
            num_classes + 1,
            rpn_anchor_generator=_Float32Anchors(_ANCHOR_SIDES, _ANCHOR_RATIOS),
            rpn_head=None if tower is None else UniHeadRPNHead(tower, _RPN_WIDTH),
        )
        self.rpn, self.roi_heads = assembled.rpn, assembled.roi_heads
        self.rpn.head.register_forward_hook(_widen_outputs)
        for branch in ("box", "mask") if self.needs_masks else ("box",):
            getattr(self.roi_heads, f"{branch}_head").register_forward_pre_hook(_match_weights)
            getattr(self.roi_heads, f"{branch}_predictor").register_forward_hook(_widen_outputs)
            # Left alone, a pooler guesses the strides from its first image, and keeps the guess.
            pooler = getattr(self.roi_heads, f"{branch}_roi_pool")
            pooler.scales = [1 / stride for stride in self.backbone_strides]
            pooler.map_levels = LevelMapper(k_min=2, k_max=5)

    def pyramid(self, batch: ImageBatch) -> list[Tensor]:
        """P2 to P5, and a P6 for the RPN that is every second cell of P5."""
        levels = self.neck(self.backbone(batch.pixels))
        return [*levels, levels[-1][..., ::2, ::2]]

    def predict(self, batch: ImageBatch) -> None:
        """Runs the layers on as many regions as inference keeps, without choosing any.

        The real path's sizes depend on the image; this one is for counting operations.
        """
        levels = self.pyramid(batch)
        self.rpn.head(levels)
        heads = self.roi_heads
        regions = levels[0].new_zeros(self.rpn.post_nms_top_n(), WIDTH, 7, 7)
        heads.box_predictor(heads.box_head(regions))
        if self.needs_masks:
            regions = levels[0].new_zeros(heads.detections_per_img, WIDTH, 14, 14)
            heads.mask_predictor(heads.mask_head(regions))

    def _run(
        self, batch: ImageBatch, targets: list[dict[str, Tensor]] | None = None
    ) -> tuple[list[Detections], Losses]:
        levels = {str(index): x for index, x in enumerate(self.pyramid(batch))}
        proposals, rpn_losses = self.rpn(ImageList(batch.pixels, batch.sizes), levels, targets)
        # RoIAlign wants NCHW in the boxes' type. Converting here serves both branches.
        layout = torch.contiguous_format
        levels = {name: x.to(torch.float32, memory_format=layout) for name, x in levels.items()}
        found, roi_losses = self.roi_heads(levels, proposals, batch.sizes, targets)
        return found, rpn_losses | roi_losses

    def losses(self, batch: ImageBatch, objects: Objects, targets: Sequence[Target]) -> Losses:
        shifted = []
        for image, count in enumerate(objects.counts):
            # torchvision keeps label 0 for the background.
            boxes, labels = objects.boxes[image, :count], objects.labels[image, :count] + 1
            shifted.append({"boxes": boxes, "labels": labels})
            if self.needs_masks:
                masks = targets[image]["masks"].reshape(count, *batch.sizes[image])
                shifted[-1]["masks"] = masks.to(boxes.device, non_blocking=masks.is_cpu).bool()
        return self._run(batch, shifted)[1]

    def detections(self, batch: ImageBatch) -> list[Detections]:
        detections = self._run(batch)[0]
        for found, size in zip(detections, batch.sizes, strict=True):
            found["labels"] = found["labels"] - 1
            if self.needs_masks:
                found["masks"] = paste_masks_in_image(found["masks"], found["boxes"], size)
        return detections


class MaskRCNN(FasterRCNN):
    """He et al., "Mask R-CNN".

    Targets hold `(N, H, W)` binary `masks`, and detections `(N, 1, H, W)` probabilities.
    """

    needs_masks = True


def _match_weights(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Pooled features are float32, also in a model that was cast to half precision."""
    return inputs[0].to(next(module.parameters()).dtype)


def _widen_outputs(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """torchvision decodes boxes and computes losses in the type of the predictions."""
    if isinstance(outputs, Tensor):
        return outputs.float()
    return [_widen_outputs(module, inputs, output) for output in outputs]
