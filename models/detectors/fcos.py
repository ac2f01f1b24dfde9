"""FCOS: no anchors, centre sampling, focal, GIoU and centerness losses."""

from torch import Tensor

from unihead_models.backbones.base import Freezing
from unihead_models.detectors.base import Losses
from unihead_models.detectors.centerness import CenternessDetector
from unihead_models.detectors.one_stage import Predictions
from unihead_models.detectors.released_keys import one_stage_form
from unihead_models.parts.anchors import Grid
from unihead_models.parts.assigners import assign_fcos
from unihead_models.parts.boxes import from_distances
from unihead_models.parts.inputs import Objects


class FCOS(CenternessDetector):
    """Tian et al., "FCOS: Fully Convolutional One-Stage Object Detection"."""

    freezing = Freezing(norm_affine=True)
    point_offset = 0.5
    relu_before_p7 = True
    box_weight = 1.0
    least_box_divisor = 1e-6
    released = one_stage_form("conv")._replace(caffe_backbones=("r50", "r101"))

    def decode(self, regression: Tensor, grid: Grid) -> Tensor:
        return from_distances(regression.clamp(min=0) * grid.strides, grid.points)

    def loss(self, predictions: Predictions, grid: Grid, objects: Objects) -> Losses:
        assigned = assign_fcos(grid, objects)
        return self.assigned_loss(predictions, grid, assigned, assigned.positive.sum().float())
