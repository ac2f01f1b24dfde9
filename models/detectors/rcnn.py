"""Faster R-CNN and Mask R-CNN: torchvision's two stages, on our backbones and inputs."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss
from torchvision.ops.poolers import LevelMapper

from unihead_models.backbones.base import Backbone
from unihead_models.detectors.base import Detector, Losses, sharing_layers
from unihead_models.parts.inputs import ImageBatch, Objects, Target
from unihead_models.parts.layers import WIDTH, head_conv
from unihead_models.parts.necks import FeaturePyramid
from unihead_models.parts.postprocess import Detections, Limits
from unihead_models.parts.regions import ChunkedMatcher, LazyMasks, mask_targets

_ANCHOR_SIDES = (32, 64, 128, 256, 512)
_ANCHOR_RATIOS = (0.5, 1.0, 2.0)
_RPN_WIDTH = 128
_PROPOSALS = 1000  # torchvision's count for inference,
_PROPOSALS_PER_DETECTION = 3  # which grows with the limit on detections.

Levels = dict[str, Tensor]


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
    exports_to_onnx = False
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
        matcher = self.rpn.proposal_matcher
        self.rpn.proposal_matcher = ChunkedMatcher(matcher.high_threshold, matcher.low_threshold)
        self.rpn.box_similarity = ChunkedMatcher.uncompared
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

    def with_limits(
        self, max_detections: int | None = None, min_score: float | None = None, **others: Any
    ) -> Detector:
        limited: Any = super().with_limits(max_detections, min_score, **others)
        limited.rpn, limited.roi_heads = rpn, heads = (
            sharing_layers(self.rpn),
            sharing_layers(self.roi_heads),
        )
        if limited.limits.nms_iou is not None:
            heads.nms_thresh = limited.limits.nms_iou
        if others.get("labels") is not None:
            heads.box_predictor = predictor = sharing_layers(heads.box_predictor)
            predictor._forward_hooks = predictor._forward_hooks.copy()
            predictor.register_forward_hook(partial(_hide_unwanted, limited.limits))
        if min_score is not None:
            heads.score_thresh = min_score
        if max_detections is not None:
            heads.detections_per_img = max_detections
            proposals = {"testing": max(_PROPOSALS, _PROPOSALS_PER_DETECTION * max_detections)}
            rpn._pre_nms_top_n = rpn._pre_nms_top_n | proposals
            rpn._post_nms_top_n = rpn._post_nms_top_n | proposals
        return limited

    def _propose(
        self, batch: ImageBatch, targets: Sequence[Target] | None = None
    ) -> tuple[Levels, list[Tensor], Losses]:
        levels = {str(index): x for index, x in enumerate(self.pyramid(batch))}
        proposals, losses = self.rpn(ImageList(batch.pixels, batch.sizes), levels, targets)
        # RoIAlign wants NCHW in the boxes' type. Converting here serves both branches.
        layout = torch.contiguous_format
        levels = {name: x.to(torch.float32, memory_format=layout) for name, x in levels.items()}
        return levels, proposals, losses

    def _branch(self, name: str, levels: Levels, regions: list[Tensor], batch: ImageBatch) -> Any:
        pool, head, predictor = (
            getattr(self.roi_heads, f"{name}_{part}") for part in ("roi_pool", "head", "predictor")
        )
        return predictor(head(pool(levels, regions, batch.sizes)))

    def losses(self, batch: ImageBatch, objects: Objects, targets: Sequence[Target]) -> Losses:
        shifted = [  # torchvision keeps label 0 for the background.
            {
                "boxes": objects.boxes[image, :count],
                "labels": objects.labels[image, :count] + 1,
                "masks": targets[image].get("masks"),
            }
            for image, count in enumerate(objects.counts)
        ]
        levels, proposals, losses = self._propose(batch, shifted)
        regions, owners, labels, deltas = self.roi_heads.select_training_samples(proposals, shifted)
        losses["loss_classifier"], losses["loss_box_reg"] = fastrcnn_loss(
            *self._branch("box", levels, regions, batch), labels, deltas
        )
        if self.needs_masks:  # torchvision's own step turns every object's mask into floats.
            regions, owners, labels = (
                [x[label > 0] for x, label in zip(values, labels, strict=True)]
                for values in (regions, owners, labels)
            )
            logits = self._branch("mask", levels, regions, batch)
            masks = [target["masks"] for target in targets]
            losses["loss_mask"] = _mask_loss(logits, masks, regions, owners, torch.cat(labels))
        return losses

    def detections(self, batch: ImageBatch) -> list[Detections]:
        levels, proposals, _ = self._propose(batch)
        detections, _ = self.roi_heads(levels, proposals, batch.sizes)
        return [found | {"labels": found["labels"] - 1} for found in detections]


class MaskRCNN(FasterRCNN):
    """He et al., "Mask R-CNN".

    Targets hold `(N, H, W)` binary `masks`, and detections `(N, 1, H, W)` probabilities.
    """

    needs_masks = True
    _lazy_masks = False

    def with_lazy_masks(self) -> Detector:
        lazy = sharing_layers(self)
        lazy._lazy_masks = True
        return lazy

    def detections(self, batch: ImageBatch) -> list[Detections]:
        detections: list[dict[str, Any]] = super().detections(batch)
        for found, size in zip(detections, batch.sizes, strict=True):
            masks = LazyMasks(found["masks"], found["boxes"], size)
            found["masks"] = masks if self._lazy_masks else masks.all()
        return detections


def _mask_loss(
    logits: Tensor, masks: list[Tensor], regions: list[Tensor], owners: list[Tensor], labels: Tensor
) -> Tensor:
    if not len(logits):
        return logits.sum()  # Zero, but every layer still gets a gradient.
    images = zip(masks, regions, owners, strict=True)
    truth = torch.cat([mask_targets(*image, logits.shape[-1]) for image in images])
    own = logits[torch.arange(len(labels), device=labels.device), labels]
    return F.binary_cross_entropy_with_logits(own, truth)


def _hide_unwanted(limits: Limits, module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Counts the unwanted classes as background, which leaves the others' scores as they were."""
    logits, deltas = outputs
    background, classes = logits[:, :1], logits[:, 1:]
    hidden = torch.cat([background, classes[:, limits.unwanted(classes)]], 1).logsumexp(1, True)
    return torch.cat([hidden, limits.of_wanted_classes(classes)], 1), deltas


def _match_weights(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Pooled features are float32, also in a model that was cast to half precision."""
    return inputs[0].to(next(module.parameters()).dtype)


def _widen_outputs(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """torchvision decodes boxes and computes losses in the type of the predictions."""
    if isinstance(outputs, Tensor):
        return outputs.float()
    return [_widen_outputs(module, inputs, output) for output in outputs]
