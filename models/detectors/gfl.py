"""GFL and GFLv2: ATSS's assignment, a distribution for each side, and IoU as the class target."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from unihead_models.backbones.base import Backbone
from unihead_models.detectors.base import Losses, ShortRecipe
from unihead_models.detectors.one_stage import (
    Levels,
    OneStageDetector,
    Predictions,
    apply_to_levels,
)
from unihead_models.detectors.released_keys import one_stage_form
from unihead_models.parts.anchors import STRIDES, Grid
from unihead_models.parts.assigners import assign_atss
from unihead_models.parts.boxes import from_distances, iou, to_distances
from unihead_models.parts.inputs import Objects
from unihead_models.parts.layers import LevelScales, flatten_levels, head_conv, with_class_prior
from unihead_models.parts.losses import (
    distribution_focal_loss,
    giou_loss,
    mean_over_processes,
    quality_focal_loss,
)

BINS = 17  # distances of 0 to 16 strides
_TOP_BINS = 4


class GFL(OneStageDetector):
    """Li et al., "Generalized Focal Loss". Its regression is `(B, A, 4, BINS)` logits."""

    released = one_stage_form("gfl")
    short_recipe = ShortRecipe(max_rate_gain=6, rate_factors={"backbone.": 1 / 3, "offset": 0.1})
    least_box_weight = 0.0  # A positive's box losses are weighted by its score, or by this.

    def __init__(self, backbone: Backbone, num_classes: int, tower: nn.Module | None) -> None:
        super().__init__(backbone, num_classes, tower)
        self.class_predictor = with_class_prior(head_conv(num_classes + self.spare_classes))
        self.box_predictor = head_conv(4 * BINS)
        self.scales = LevelScales(len(STRIDES))

    def ease_start(self) -> None:
        # Even odds for all bins give boxes 16 strides wide. These give about 5.
        assert self.box_predictor.bias is not None
        self.box_predictor.bias.data.copy_(-torch.arange(BINS).repeat(4) / 3)

    def adapt_to_short_run(self) -> None:
        # A score learns the box's IoU, and the box learns in proportion to the score. So a small
        # or rare class, whose first boxes fit badly, would take thousands of steps to get going.
        self.least_box_weight = 0.5

    def head(self, class_features: Levels, box_features: Levels) -> Predictions:
        classes = self.class_predictor.out_channels
        bins = flatten_levels(self.scales([self.box_predictor(x) for x in box_features]), 4 * BINS)
        return Predictions(
            apply_to_levels(self.class_predictor, class_features, classes),
            bins.unflatten(-1, (4, BINS)),
        )

    def decode(self, regression: Tensor, grid: Grid) -> Tensor:
        expectation = (regression.softmax(-1) * torch.arange(BINS, device=grid.device)).sum(-1)
        return from_distances(expectation * grid.strides, grid.points)

    def loss(self, predictions: Predictions, grid: Grid, objects: Objects) -> Losses:
        assigned = assign_atss(grid.anchors(self.anchor_shapes), grid, objects)
        positives = assigned.positives()
        cells, bins = grid.at(positives.candidates), positives.of(predictions.regression)
        boxes = self.decode(bins, cells)
        overlap = iou(boxes.detach(), positives.boxes) * positives.mask
        quality = overlap.new_zeros(assigned.positive.shape)
        quality[positives.images, positives.candidates] = overlap
        focal = quality_focal_loss(predictions.logits, assigned.labels, quality)
        distances = to_distances(positives.boxes, cells.points) / cells.strides
        dfl = distribution_focal_loss(bins, distances).mean(-1)
        weight = positives.of(predictions.logits.detach()).amax(-1).sigmoid()
        weight = weight.clamp(min=self.least_box_weight) * positives.mask
        weight = weight / mean_over_processes(weight.sum()).clamp(min=1)
        return {
            "loss_cls": (focal * assigned.scored).sum() / mean_over_processes(assigned.count()),
            "loss_bbox": 2 * (giou_loss(boxes, positives.boxes) * weight).sum(),
            "loss_dfl": 0.25 * (dfl * weight).sum(),
        }


class GFLv2(GFL):
    """Li et al., "Generalized Focal Loss V2": sharp distributions raise a box's score.

    The released class layer has a spare last channel. It trains as a class that never occurs, and
    is never reported.
    """

    spare_classes = 1
    unihead_defaults: ClassVar[dict[str, Any]] = {"num_dat": 3, "num_cit": 3}
    released = one_stage_form("gfl", quality_predictor="reg_conf")

    def __init__(self, backbone: Backbone, num_classes: int, tower: nn.Module | None) -> None:
        super().__init__(backbone, num_classes, tower)
        self.quality_predictor = nn.Sequential(
            head_conv(64, kernel=1, inputs=4 * (_TOP_BINS + 1)),
            nn.ReLU(inplace=True),
            head_conv(1, kernel=1, inputs=64),
        )

    def head(self, class_features: Levels, box_features: Levels) -> Predictions:
        plain = super().head(class_features, box_features)
        top = plain.regression.softmax(-1).topk(_TOP_BINS).values
        sharpness = torch.cat([top, top.mean(-1, keepdim=True)], -1).flatten(2)
        # All levels go through the 1×1 convolutions at once, as an image of one column.
        column = sharpness.transpose(1, 2)[..., None].to(self.box_predictor.weight.dtype)
        quality = self.quality_predictor(column)[:, 0].float()
        # The logit of sigmoid(logits) · sigmoid(quality), which keeps the losses in log space.
        logits = -torch.logaddexp(F.softplus(-quality) - plain.logits, -quality)
        return Predictions(logits, plain.regression)
