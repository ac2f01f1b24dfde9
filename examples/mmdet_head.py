"""UniHead as an mmdetection head. `mmdet_config.py`, beside this file, builds a detector on it."""

import unihead_ops

# Importing mmdet's models imports mmcv.ops, so this comes first.
unihead_ops.compat.mmcv.install()

# ruff: noqa: E402
from typing import Any

from mmdet.models.dense_heads import RetinaHead
from mmdet.registry import MODELS
from torch import Tensor


@MODELS.register_module()
class UniRetinaHead(RetinaHead):
    """Keeps RetinaHead's predictors, losses and decoding, and feeds them from one tower."""

    def __init__(self, in_channels: int, num_dat: int = 2, num_cit: int = 2, **kwargs: Any) -> None:
        # RetinaHead's default would also overwrite the tower's own initial weights.
        predictors = [
            {"type": "Normal", "name": "retina_cls", "std": 0.01, "bias_prob": 0.01},
            {"type": "Normal", "name": "retina_reg", "std": 0.01},
        ]
        kwargs.setdefault("init_cfg", {"type": "Normal", "override": predictors})
        super().__init__(in_channels=in_channels, stacked_convs=0, **kwargs)
        self.tower = unihead_ops.nn.UniHead(in_channels, num_dat, num_cit)

    def forward(self, levels: tuple[Tensor, ...]) -> tuple[list[Tensor], list[Tensor]]:
        class_features, box_features = self.tower(list(levels))
        return (
            [self.retina_cls(level) for level in class_features],
            [self.retina_reg(level) for level in box_features],
        )
