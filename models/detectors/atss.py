"""ATSS: one square anchor to a cell, adaptive assignment, focal, GIoU and centerness losses."""

from torch import Tensor

from unihead_models.detectors.base import Losses
from unihead_models.detectors.centerness import CenternessDetector
from unihead_models.detectors.one_stage import Predictions
from unihead_models.detectors.released_keys import one_stage_form
from unihead_models.parts.anchors import Grid
from unihead_models.parts.assigners import assign_atss
from unihead_models.parts.boxes import DeltaCoder
from unihead_models.parts.inputs import Objects


class ATSS(CenternessDetector):
    """Zhang et al., "Bridging the Gap Between Anchor-based and Anchor-free Detection"."""

    coder = DeltaCoder((0.1, 0.1, 0.2, 0.2))
    box_weight = 2.0
    least_box_divisor = 1.0
    released = one_stage_form("atss")

    def decode(self, regression: Tensor, grid: Grid) -> Tensor:
        return self.coder.decode(regression, grid.anchors(self.anchor_shapes))

    def loss(self, predictions: Predictions, grid: Grid, objects: Objects) -> Losses:
        assigned = assign_atss(grid.anchors(self.anchor_shapes), grid, objects)
        return self.assigned_loss(predictions, grid, assigned, assigned.count())
