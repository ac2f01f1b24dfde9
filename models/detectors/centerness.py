"""The head and losses that FCOS and ATSS share."""

from torch import Tensor, nn
from torch.nn import functional as F

from unihead_models.backbones.base import Backbone
from unihead_models.detectors.base import Losses
from unihead_models.detectors.one_stage import (
    Levels,
    OneStageDetector,
    Predictions,
    apply_to_levels,
)
from unihead_models.parts.anchors import STRIDES, Grid
from unihead_models.parts.assigners import Assignment
from unihead_models.parts.boxes import centerness
from unihead_models.parts.layers import LevelScales, flatten_levels, head_conv, with_class_prior
from unihead_models.parts.losses import focal_loss, giou_loss, mean_over_processes


class CenternessDetector(OneStageDetector):
    """One box for each cell, and a score for how central the cell is in that box."""

    box_weight: float
    least_box_divisor: float

    def __init__(self, backbone: Backbone, num_classes: int, tower: nn.Module | None) -> None:
        super().__init__(backbone, num_classes, tower)
        self.class_predictor = with_class_prior(head_conv(num_classes))
        self.box_predictor = head_conv(4)
        self.centerness_predictor = head_conv(1)
        self.scales = LevelScales(len(STRIDES))

    def head(self, class_features: Levels, box_features: Levels) -> Predictions:
        return Predictions(
            apply_to_levels(self.class_predictor, class_features, self.num_classes),
            flatten_levels(self.scales([self.box_predictor(x) for x in box_features]), 4),
            apply_to_levels(self.centerness_predictor, box_features, 1).squeeze(-1),
        )

    def assigned_loss(
        self, predictions: Predictions, grid: Grid, assigned: Assignment, count: Tensor
    ) -> Losses:
        """Focal, GIoU and centerness losses; the first and last are divided by `count`."""
        assert predictions.centerness is not None
        positives = assigned.positives()
        cells = grid.at(positives.candidates)
        central = centerness(positives.boxes, cells.points).where(positives.mask, 0)
        focal = focal_loss(predictions.logits, assigned.labels, assigned.positive)
        giou = giou_loss(self.decode(positives.of(predictions.regression), cells), positives.boxes)
        entropy = F.binary_cross_entropy_with_logits(
            positives.of(predictions.centerness), central, reduction="none"
        )
        count = mean_over_processes(count).clamp(min=1)
        box_divisor = mean_over_processes(central.sum()).clamp(min=self.least_box_divisor)
        return {
            "loss_cls": (focal * assigned.scored).sum() / count,
            "loss_bbox": self.box_weight * (giou * central).sum() / box_divisor,
            "loss_centerness": (entropy * positives.mask).sum() / count,
        }
