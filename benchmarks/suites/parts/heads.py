"""From a head's outputs to its losses, assignment included, and to its detections, NMS included."""

from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine import Config, DefaultScope
from torch import Tensor
from torchvision.models.detection import RetinaNet
from torchvision.ops import box_iou

from benchmarks.harness import OURS, Benchmark, Settings
from benchmarks.harness.targets import CLASSES
from benchmarks.suites.parts.scene import Forward, Scene, scenes
from unihead_models import create_model
from unihead_models.detectors.gfl import BINS
from unihead_models.detectors.one_stage import Predictions
from unihead_models.parts.anchors import STRIDES
from unihead_models.parts.postprocess import DETECTIONS_PER_IMAGE

# Each family's name in `create_model`, and its settings in mmdet.
FAMILIES = {
    "RetinaNet": ("retinanet_r18", "retinanet/retinanet_r50_fpn_1x_coco.py"),
    "FreeAnchor": ("freeanchor_r18", "free_anchor/freeanchor_r50_fpn_1x_coco.py"),
    "ATSS": ("atss_r18", "atss/atss_r50_fpn_1x_coco.py"),
    "GFL": ("gfl_r18", "gfl/gfl_r50_fpn_1x_coco.py"),
}


def heads(settings: Settings) -> Iterator[Benchmark]:
    for family, (name, config) in FAMILIES.items():
        model = create_model(name)
        head = _mmdet_head(config, model)
        for scene in scenes(settings, family):
            outputs = _Outputs(scene, model, family)
            yield scene.benchmark(f"{family} losses", outputs.losses(head), outputs.leaves)
            if family != "FreeAnchor":  # It predicts as RetinaNet does.
                yield scene.benchmark(f"{family} post-processing", outputs.detections(head))


def _mmdet_head(path: str, model: Any) -> Any:
    config = Config.fromfile(files("mmdet") / ".mim" / "configs" / path).model
    with DefaultScope.overwrite_default_scope("mmdet"):
        stages = {name: config[name] for name in ("train_cfg", "test_cfg")}
        head = MODELS.build(config.bbox_head, default_args=stages)
    # Its anchors equal ours up to rounding, but rounding decides between those that tie.
    unit = model.anchor_shapes.boxes(torch.device("cpu"))
    head.prior_generator.base_anchors = [stride * unit for stride in STRIDES]
    return head


class _Outputs:
    """A trained head's outputs: only the candidates that overlap an object score for its class."""

    def __init__(self, scene: Scene, model: Any, family: str) -> None:
        self._scene, self._model, self._family = scene, model, family
        self._anchors = scene.grid().anchors(model.anchor_shapes)
        self._counts = [len(model.anchor_shapes) * count for count in scene.grid().counts]
        normal = partial(torch.randn, scene.batch, len(self._anchors), device=scene.device)
        logits = normal(CLASSES) - 7.5
        for image, target in zip(logits, scene.targets, strict=True):
            overlap, owner = box_iou(self._anchors, target["boxes"]).max(1)
            image.scatter_add_(1, target["labels"][owner, None], 10 * overlap[:, None])
        regression = normal(4, BINS) if family == "GFL" else 0.1 * normal(4)
        tensors = [logits, regression, *([normal()] if family == "ATSS" else [])]

        # Each side gets the layout that it works in, so neither pays for a conversion.
        self._flat = [tensor.requires_grad_() for tensor in tensors]
        self._maps = [self._to_maps(tensor.detach()) for tensor in tensors]
        self.leaves = [*self._flat, *(level for levels in self._maps for level in levels)]
        size = {"img_shape": scene.shape, "pad_shape": scene.shape}
        self._metadata = [size] * scene.batch

    def _to_maps(self, flat: Tensor) -> list[Tensor]:
        levels = zip(flat.split(self._counts, 1), self._scene.levels, strict=True)
        maps = (level.reshape(len(flat), *shape, -1).contiguous() for level, shape in levels)
        return [level.permute(0, 3, 1, 2).requires_grad_() for level in maps]

    def losses(self, head: Any) -> dict[str, Forward]:
        def ours() -> list[Tensor]:
            scene = self._scene
            losses = self._model.loss(Predictions(*self._flat), scene.grid(), scene.objects)
            return list(losses.values())

        def mmdet() -> list[Tensor]:
            losses = head.loss_by_feat(*self._maps, self._scene.instances, self._metadata)
            return [torch.stack(x).sum() if isinstance(x, list) else x for x in losses.values()]

        return {OURS: ours, "mmdet": mmdet}

    def detections(self, head: Any) -> dict[str, Forward]:
        scene = self._scene

        def ours() -> list[Tensor]:
            found = self._model.postprocess(Predictions(*self._flat), scene.grid(), scene.extents)
            return [_padded(image["scores"]) for image in found]

        def mmdet() -> list[Tensor]:
            found = head.predict_by_feat(*self._maps, batch_img_metas=self._metadata)
            return [_padded(image.scores) for image in found]

        peers = {"torchvision": self._torchvision()} if self._family == "RetinaNet" else {}
        return {OURS: ours, "mmdet": mmdet, **peers}

    def _torchvision(self) -> Forward:
        backbone: Any = torch.nn.Identity()
        backbone.out_channels = 1
        model = RetinaNet(backbone, CLASSES, detections_per_img=DETECTIONS_PER_IMAGE)
        logits, deltas = (tensor.split(self._counts, 1) for tensor in self._flat)
        anchors, sizes = (
            [x] * self._scene.batch for x in (self._anchors.split(self._counts), self._scene.shape)
        )
        outputs = {"cls_logits": logits, "bbox_regression": deltas}
        postprocess = partial(model.postprocess_detections, outputs, anchors, sizes)
        return lambda: [_padded(image["scores"]) for image in postprocess()]


def _padded(scores: Tensor) -> Tensor:
    return torch.nn.functional.pad(scores, (0, DETECTIONS_PER_IMAGE - len(scores)))
