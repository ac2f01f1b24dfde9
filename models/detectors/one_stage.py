"""What the one-stage detectors share: backbone, pyramid, tower and post-processing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

from torch import Tensor, nn

from unihead_models.backbones.base import Backbone
from unihead_models.backbones.swin import Swin
from unihead_models.detectors.base import Detector, Losses, full_precision
from unihead_models.parts.anchors import AnchorShapes, Grid
from unihead_models.parts.inputs import ImageBatch, Objects, Target
from unihead_models.parts.layers import flatten_levels
from unihead_models.parts.necks import FeaturePyramid
from unihead_models.parts.postprocess import Detections, dense_detections
from unihead_models.parts.towers import ParallelTower

Levels = Sequence[Tensor]


@dataclass(frozen=True)
class Predictions:
    """A head's float32 outputs for all `A` candidates of each image."""

    logits: Tensor  # (B, A, classes)
    regression: Tensor  # (B, A, ...), which the detector's `decode` turns into boxes
    centerness: Tensor | None = None  # (B, A) logits


def apply_to_levels(layer: nn.Module, levels: Levels, width: int) -> Tensor:
    """Runs a predictor on each level, and gives `(B, A, width)` in float32."""
    return flatten_levels([layer(x) for x in levels], width).float()


class OneStageDetector(Detector):
    """A family states its settings below, and writes `head`, `decode` and `loss`.

    Args:
        tower: Turns levels into class features and box features. `None` is the parallel baseline.
    """

    anchor_shapes: ClassVar[AnchorShapes] = AnchorShapes()
    point_offset: ClassVar[float] = 0.0  # from a cell's corner, in strides
    spare_classes: ClassVar[int] = 0  # last class channels, which are never reported
    nms_iou: ClassVar[float] = 0.6
    p6_from: ClassVar[Literal["c5", "p5"]] = "p5"
    relu_before_p7: ClassVar[bool] = False
    pyramid_norm: ClassVar[bool] = False
    baseline_depth: ClassVar[int] = 4
    baseline_norm: ClassVar[bool] = True

    def __init__(self, backbone: Backbone, num_classes: int, tower: nn.Module | None) -> None:
        super().__init__(backbone, num_classes)
        self.neck = FeaturePyramid(
            backbone.channels,
            p6_from="c5" if isinstance(backbone, Swin) else self.p6_from,
            relu_before_p7=self.relu_before_p7,
            norm=self.pyramid_norm,
        )
        self.tower = (
            ParallelTower(self.baseline_depth, self.baseline_norm) if tower is None else tower
        )

    @classmethod
    def classes_in(cls, outputs: int) -> int:
        return max(outputs // len(cls.anchor_shapes) - cls.spare_classes, 1)

    def head(self, class_features: Levels, box_features: Levels) -> Predictions:
        """Runs the predictors on the tower's two streams."""
        raise NotImplementedError

    def decode(self, regression: Tensor, grid: Grid) -> Tensor:
        """`(B, A, 4)` boxes in pixels."""
        raise NotImplementedError

    def loss(self, predictions: Predictions, grid: Grid, objects: Objects) -> Losses:
        """Assigns the objects, and gives the weighted losses."""
        raise NotImplementedError

    def predict(self, batch: ImageBatch) -> tuple[Predictions, Grid]:
        levels = self.neck(self.backbone(batch.pixels))
        return self.head(*self.tower(levels)), Grid(levels, batch.extents, self.point_offset)

    def losses(self, batch: ImageBatch, objects: Objects, targets: Sequence[Target]) -> Losses:
        predictions, grid = self.predict(batch)
        with full_precision(batch.pixels):
            return self.loss(predictions, grid, objects)

    def detections(self, batch: ImageBatch) -> list[Detections]:
        return self.postprocess(*self.predict(batch), batch.extents)

    def postprocess(
        self, predictions: Predictions, grid: Grid, extents: Tensor
    ) -> list[Detections]:
        """The detections in images whose `(width, height)` are `extents`."""
        return dense_detections(
            self.limits.of_wanted_classes(predictions.logits[..., : self.num_classes]),
            self.decode(predictions.regression, grid),
            predictions.centerness,
            [cells * len(self.anchor_shapes) for cells in grid.counts],
            extents,
            self.nms_iou if self.limits.nms_iou is None else self.limits.nms_iou,
            self.limits,
        )
