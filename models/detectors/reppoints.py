"""RepPoints: a box is the spread of nine points, which a deformable convolution then samples."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from unihead_models.backbones.base import Backbone
from unihead_models.detectors.base import Losses, PaperRecipe
from unihead_models.detectors.one_stage import Levels, OneStageDetector, Predictions
from unihead_models.detectors.released_keys import one_stage_form
from unihead_models.parts.anchors import Grid
from unihead_models.parts.assigners import Assignment, assign_max_iou, assign_nearest_cell
from unihead_models.parts.inputs import Objects, constant
from unihead_models.parts.layers import WIDTH, flatten_levels, head_conv, with_class_prior
from unihead_models.parts.losses import focal_loss, smooth_l1_loss
from unihead_ops.nn import DeformConv2d

POINTS = 9
_TAPS = [value for dy in (-1, 0, 1) for dx in (-1, 0, 1) for value in (dy, dx)]


@dataclass(frozen=True, kw_only=True)
class _TwoStepPredictions(Predictions):
    """`regression` is the refined box, and `first` the box before. Both are offsets in strides."""

    first: Tensor


class RepPoints(OneStageDetector):
    """Yang et al., "RepPoints: Point Set Representation for Object Detection"."""

    nms_iou = 0.5
    p6_from = "c5"
    pyramid_norm = True
    baseline_depth = 3
    unihead_defaults: ClassVar[dict[str, Any]] = {"final_norm": True}
    paper_recipe = PaperRecipe(gradient_clip=35.0)
    released = one_stage_form(
        "reppoints",
        class_conv="reppoints_cls_conv",
        class_predictor="reppoints_cls_out",
        first_conv="reppoints_pts_init_conv",
        first_predictor="reppoints_pts_init_out",
        refine_conv="reppoints_pts_refine_conv",
        refine_predictor="reppoints_pts_refine_out",
        log_spread="moment_transfer",
    )

    def __init__(self, backbone: Backbone, num_classes: int, tower: nn.Module | None) -> None:
        super().__init__(backbone, num_classes, tower)
        self.first_conv = head_conv(WIDTH)
        self.first_predictor = head_conv(2 * POINTS, kernel=1)
        self.class_conv = _deformable_conv()
        self.class_predictor = with_class_prior(head_conv(num_classes, kernel=1))
        self.refine_conv = _deformable_conv()
        self.refine_predictor = head_conv(2 * POINTS, kernel=1)
        self.log_spread = nn.Parameter(torch.zeros(2))

    def head(self, class_features: Levels, box_features: Levels) -> Predictions:
        taps = constant(_TAPS, box_features[0].device)[:, None, None]
        logits, first, refined = [], [], []
        for class_x, box_x in zip(class_features, box_features, strict=True):
            points = self.first_predictor(self.first_conv(box_x).relu()).float()
            offset = _scale_gradient(points, 0.1) - taps
            logits.append(self.class_predictor(self.class_conv(class_x, offset).relu()))
            step = self.refine_predictor(self.refine_conv(box_x, offset).relu())
            first.append(points)
            refined.append(points.detach() + step)
        return _TwoStepPredictions(
            flatten_levels(logits, self.num_classes).float(),
            self._to_boxes(refined),
            first=self._to_boxes(first),
        )

    def _to_boxes(self, levels: Levels) -> Tensor:
        """`(dy, dx)` points to their mean plus or minus their deviation, as `xyxy`."""
        points = flatten_levels(levels, 2 * POINTS).unflatten(-1, (POINTS, 2)).flip(-1)
        mean = points.mean(-2)
        half = points.std(-2) * _scale_gradient(self.log_spread.float(), 0.01).exp()
        return torch.cat([mean - half, mean + half], -1)

    def decode(self, regression: Tensor, grid: Grid) -> Tensor:
        return regression * grid.strides + grid.points.repeat(1, 2)

    def loss(self, predictions: Predictions, grid: Grid, objects: Objects) -> Losses:
        assert isinstance(predictions, _TwoStepPredictions)
        first = self.decode(predictions.first, grid)
        refined = self.decode(predictions.regression, grid)
        assigned = assign_max_iou(first.detach(), grid.valid(), objects)
        focal = focal_loss(predictions.logits, assigned.labels, assigned.positive)
        return {
            "loss_cls": (focal * assigned.scored).sum() / assigned.count(),
            "loss_pts_init": 0.5 * _corner_loss(first, assign_nearest_cell(grid, objects), grid),
            "loss_pts_refine": _corner_loss(refined, assigned, grid),
        }


def _corner_loss(boxes: Tensor, assigned: Assignment, grid: Grid) -> Tensor:
    positives = assigned.positives()
    unit = 4 * grid.strides[positives.candidates]
    error = smooth_l1_loss(positives.of(boxes) / unit, positives.boxes / unit)
    return (error * positives.mask).sum() / assigned.count()


def _scale_gradient(x: Tensor, factor: float) -> Tensor:
    """The same values, with `factor` times the gradient."""
    return torch.lerp(x.detach(), x, factor)


def _deformable_conv() -> DeformConv2d:
    conv = DeformConv2d(WIDTH, WIDTH, 3, padding=1, bias=False)
    bound = math.sqrt(6 / (POINTS * WIDTH))
    nn.init.uniform_(conv.weight, -bound, bound)
    return conv
