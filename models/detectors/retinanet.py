"""RetinaNet: nine anchors to a cell, max-IoU assignment, focal and L1 losses."""

from torch import Tensor, nn

from unihead_models.backbones.base import Backbone
from unihead_models.detectors.base import Losses
from unihead_models.detectors.one_stage import (
    Levels,
    OneStageDetector,
    Predictions,
    apply_to_levels,
)
from unihead_models.detectors.released_keys import one_stage_form
from unihead_models.parts.anchors import AnchorShapes, Grid
from unihead_models.parts.assigners import assign_max_iou
from unihead_models.parts.boxes import DeltaCoder
from unihead_models.parts.inputs import Objects
from unihead_models.parts.layers import head_conv, with_class_prior
from unihead_models.parts.losses import focal_loss


class RetinaNet(OneStageDetector):
    """Lin et al., "Focal Loss for Dense Object Detection"."""

    anchor_shapes = AnchorShapes(tuple(4 * 2 ** (i / 3) for i in range(3)), ratios=(0.5, 1.0, 2.0))
    coder = DeltaCoder()
    nms_iou = 0.5
    p6_from = "c5"
    baseline_norm = False
    released = one_stage_form("retina")

    def __init__(self, backbone: Backbone, num_classes: int, tower: nn.Module | None) -> None:
        super().__init__(backbone, num_classes, tower)
        self.class_predictor = with_class_prior(head_conv(len(self.anchor_shapes) * num_classes))
        self.box_predictor = head_conv(len(self.anchor_shapes) * 4)

    def head(self, class_features: Levels, box_features: Levels) -> Predictions:
        return Predictions(
            apply_to_levels(self.class_predictor, class_features, self.num_classes),
            apply_to_levels(self.box_predictor, box_features, 4),
        )

    def decode(self, regression: Tensor, grid: Grid) -> Tensor:
        return self.coder.decode(regression, grid.anchors(self.anchor_shapes))

    def loss(self, predictions: Predictions, grid: Grid, objects: Objects) -> Losses:
        anchors = grid.anchors(self.anchor_shapes)
        valid = grid.valid().repeat_interleave(len(self.anchor_shapes), 1)
        assigned = assign_max_iou(anchors, valid, objects)
        focal = focal_loss(predictions.logits, assigned.labels, assigned.positive)
        positives = assigned.positives()
        deltas = self.coder.encode(positives.boxes, anchors[positives.candidates])
        l1 = (positives.of(predictions.regression) - deltas).abs().sum(-1)
        count = assigned.count()
        return {
            "loss_cls": (focal * assigned.scored).sum() / count,
            "loss_bbox": (l1 * positives.mask).sum() / count,
        }
