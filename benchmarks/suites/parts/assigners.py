"""Each assigner. All give each candidate's label: -1 if it is ignored, and CLASSES for none."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from mmdet.models.dense_heads import FCOSHead
from mmdet.models.task_modules.assigners import ATSSAssigner, MaxIoUAssigner, PointAssigner
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from benchmarks.harness import OURS, Benchmark, Settings
from benchmarks.harness.targets import CLASSES
from benchmarks.suites.parts.scene import Forward, Scene, scenes
from unihead_models.detectors.retinanet import RetinaNet
from unihead_models.parts import assigners as ours
from unihead_models.parts.anchors import STRIDES, AnchorShapes


def assigners(settings: Settings) -> Iterator[Benchmark]:
    for work, prepare in (
        ("max-IoU assigner", _max_iou),
        ("ATSS assigner", _atss),
        ("FCOS assigner", _fcos),
        ("nearest-cell assigner", _nearest_cell),
    ):
        for scene in scenes(settings, work):
            yield scene.benchmark(work, prepare(scene))


def _max_iou(scene: Scene) -> dict[str, Forward]:
    anchors = scene.grid().anchors(RetinaNet.anchor_shapes)
    valid = anchors.new_ones(scene.batch, len(anchors), dtype=torch.bool)
    assigner, matcher = MaxIoUAssigner(0.5, 0.4), Matcher(0.5, 0.4, allow_low_quality_matches=True)

    def torchvision() -> list[Tensor]:
        """Its rule differs a little: an object's best anchor goes to that anchor's best object."""
        labels = []
        for target in scene.targets:
            owner = matcher(box_iou(target["boxes"], anchors))
            own = target["labels"][owner.clamp(min=0)].where(owner >= 0, CLASSES)
            labels.append(own.where(owner != Matcher.BETWEEN_THRESHOLDS, -1))
        return [torch.stack(labels)]

    return {
        OURS: lambda: _labels(ours.assign_max_iou(anchors, valid, scene.objects)),
        "mmdet": partial(_by_image, assigner.assign, anchors, scene),
        "torchvision": torchvision,
    }


def _atss(scene: Scene) -> dict[str, Forward]:
    grid = scene.grid()
    anchors = grid.anchors(AnchorShapes())
    assign = partial(ATSSAssigner(topk=9).assign, num_level_priors=grid.counts)
    return {
        OURS: lambda: _labels(ours.assign_atss(anchors, grid, scene.objects)),
        "mmdet": partial(_by_image, assign, anchors, scene),
    }


def _fcos(scene: Scene) -> dict[str, Forward]:
    grid = scene.grid(offset=0.5)
    head = FCOSHead(CLASSES, 32, feat_channels=32, strides=STRIDES, center_sampling=True)

    def mmdet() -> list[Tensor]:
        levels, _ = head.get_targets(grid.points.split(grid.counts), scene.instances)
        return [torch.cat([labels.view(scene.batch, -1) for labels in levels], dim=1)]

    return {OURS: lambda: _labels(ours.assign_fcos(grid, scene.objects)), "mmdet": mmdet}


def _nearest_cell(scene: Scene) -> dict[str, Forward]:
    grid = scene.grid()
    points = torch.cat([grid.points, grid.strides], dim=1)
    return {
        OURS: lambda: _labels(ours.assign_nearest_cell(grid, scene.objects)),
        "mmdet": partial(_by_image, PointAssigner(scale=4, pos_num=1).assign, points, scene),
    }


def _labels(assigned: ours.Assignment) -> list[Tensor]:
    return [assigned.labels.where(assigned.positive, CLASSES).where(assigned.scored, -1)]


def _by_image(assign: Callable[..., Any], priors: Tensor, scene: Scene) -> list[Tensor]:
    candidates = InstanceData(priors=priors)
    results = (assign(candidates, gt_instances=objects) for objects in scene.instances)
    return [torch.stack([found.labels.where(found.gt_inds != 0, CLASSES) for found in results])]
