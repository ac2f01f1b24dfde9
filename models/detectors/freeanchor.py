"""FreeAnchor: RetinaNet's network, where each object learns to choose from a bag of anchors."""

import torch
from torch import Tensor

from unihead_models.detectors.base import Losses, PaperRecipe
from unihead_models.detectors.one_stage import Predictions
from unihead_models.detectors.retinanet import RetinaNet
from unihead_models.parts.anchors import Grid
from unihead_models.parts.boxes import DeltaCoder, iou
from unihead_models.parts.inputs import Objects
from unihead_models.parts.losses import smooth_l1_loss

BAG_SIZE = 50
_WELL_PLACED_IOU = 0.6
_TINY = 1e-12
_BELOW_ONE = 1 - 2**-24  # in float32


class FreeAnchor(RetinaNet):
    """Zhang et al., "FreeAnchor: Learning to Match Anchors for Visual Object Detection"."""

    coder = DeltaCoder((0.1, 0.1, 0.2, 0.2))
    paper_recipe = PaperRecipe(gradient_clip=35.0)

    def loss(self, predictions: Predictions, grid: Grid, objects: Objects) -> Losses:
        anchors = grid.anchors(self.anchor_shapes)
        scores, deltas = predictions.logits.sigmoid(), predictions.regression
        positive = self._bag_loss(scores, deltas, anchors, objects)
        wrong = scores * (1 - self._match_probability(deltas, anchors, objects))
        negative = -(wrong.square() * (-wrong.clamp(max=_BELOW_ONE)).log1p()).sum()
        count = sum(objects.counts)
        return {
            "positive_bag_loss": 0.5 * (positive * objects.present).sum() / max(count, 1),
            "negative_bag_loss": 0.5 * negative / max(BAG_SIZE * count, 1),
        }

    def _bag_loss(
        self, scores: Tensor, deltas: Tensor, anchors: Tensor, objects: Objects
    ) -> Tensor:
        """`(B, G)`: how unlikely it is that an anchor of each object's bag detects it."""
        boxes = objects.boxes[:, :, None]
        chunks = objects.chunks(len(anchors))
        bags = torch.cat([iou(boxes[:, c], anchors).topk(BAG_SIZE).indices for c in chunks], 1)
        image = torch.arange(len(bags), device=bags.device)[:, None, None]
        error = smooth_l1_loss(deltas[image, bags], self.coder.encode(boxes, anchors[bags]))
        likelihood = scores[image, bags, objects.labels[..., None]] * (-0.75 * error).exp()
        # The mean while all anchors are poor, which turns into the maximum as one gets good.
        weight = 1 / (1 - likelihood).clamp(min=_TINY)
        mean_max = (weight * likelihood).sum(-1) / weight.sum(-1)
        return -mean_max.clamp(min=_TINY).log()

    @torch.no_grad()
    def _match_probability(self, deltas: Tensor, anchors: Tensor, objects: Objects) -> Tensor:
        """`(B, A, classes)`: how well each predicted box fits some object of each class."""
        boxes = self.coder.decode(deltas, anchors)[:, None]
        best = deltas.new_zeros(len(deltas), self.num_classes, len(anchors))
        for chunk in objects.chunks(len(anchors)):
            excess = (iou(objects.boxes[:, chunk, None], boxes) - _WELL_PLACED_IOU).relu_()
            excess *= objects.present[:, chunk, None]
            excess /= excess.amax(-1, keepdim=True).clamp(min=_TINY)
            labels = objects.labels[:, chunk, None].expand_as(excess)
            best.scatter_reduce_(1, labels, excess, "amax")
        return best.transpose(1, 2)
