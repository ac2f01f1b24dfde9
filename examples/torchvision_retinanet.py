"""torchvision's RetinaNet with a UniHead tower in place of its two stacks of convolutions.

Run it for one training step on a random image: python examples/torchvision_retinanet.py
"""

import torch
from torch import Tensor, nn
from torchvision.models.detection.retinanet import RetinaNet, RetinaNetHead, retinanet_resnet50_fpn

from unihead_ops.nn import UniHead


class UniRetinaNetHead(RetinaNetHead):
    """Keeps torchvision's predictors and losses, and feeds them from one tower."""

    def __init__(self, channels: int, num_anchors: int, num_classes: int) -> None:
        super().__init__(channels, num_anchors, num_classes)
        self.tower = UniHead(channels)
        self.classification_head.conv = nn.Identity()
        self.regression_head.conv = nn.Identity()

    def forward(self, levels: list[Tensor]) -> dict[str, Tensor]:
        class_features, box_features = self.tower(levels)
        return {
            "cls_logits": self.classification_head(class_features),
            "bbox_regression": self.regression_head(box_features),
        }


def with_unihead(model: RetinaNet, num_classes: int) -> RetinaNet:
    """Give `model` a new, untrained head."""
    num_anchors = model.anchor_generator.num_anchors_per_location()[0]
    model.head = UniRetinaNetHead(model.backbone.out_channels, num_anchors, num_classes)
    return model


if __name__ == "__main__":
    model = with_unihead(retinanet_resnet50_fpn(weights_backbone=None, min_size=128), num_classes=3)
    target = {"boxes": torch.tensor([[16.0, 24.0, 96.0, 112.0]]), "labels": torch.tensor([1])}
    losses = model([torch.rand(3, 128, 160)], [target])
    sum(losses.values()).backward()
    print({name: round(loss.item(), 3) for name, loss in losses.items()})
