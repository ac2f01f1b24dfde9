"""Each loss, summed over as many candidates as a batch has cells."""

from collections.abc import Iterator

import torch
from mmdet.models import losses as mmdet
from torch import Tensor
from torch.nn.functional import one_hot
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from benchmarks.harness import OURS, Benchmark, Settings
from benchmarks.harness.targets import CLASSES, random_target
from benchmarks.suites.parts.scene import Forward, Scene, scenes
from unihead_models.detectors.gfl import BINS
from unihead_models.parts import losses as ours

POSITIVE_SHARE = 0.01

Loss = tuple[dict[str, Forward], list[Tensor]]  # The contenders, and the predictions.


def losses(settings: Settings) -> Iterator[Benchmark]:
    for work, prepare in (
        ("focal loss", _focal),
        ("quality focal loss", _quality_focal),
        ("distribution focal loss", _distribution_focal),
        ("GIoU loss", _giou),
        ("smooth L1 loss", _smooth_l1),
    ):
        for scene in scenes(settings, work):
            count = scene.batch * len(scene.grid().points)
            scene.label = f"{count:,} candidates"
            yield scene.benchmark(work, *prepare(scene, count))


def _classes(scene: Scene, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, labels, and which candidates are positive."""
    logits = torch.randn(count, CLASSES, device=scene.device) - 4
    labels = torch.randint(CLASSES, (count,), device=scene.device)
    return logits.requires_grad_(), labels, torch.rand_like(logits[:, 0]) < POSITIVE_SHARE


def _boxes(scene: Scene, count: int) -> tuple[Tensor, Tensor]:
    targets = random_target(scene.shape, count, scene.device)["boxes"]
    return (targets + torch.rand_like(targets)).requires_grad_(), targets


def _focal(scene: Scene, count: int) -> Loss:
    logits, labels, positive = _classes(scene, count)
    with_background, peer = labels.where(positive, CLASSES), mmdet.FocalLoss(reduction="sum")
    targets = one_hot(with_background, CLASSES + 1)[:, :CLASSES].float()
    return {
        OURS: lambda: [ours.focal_loss(logits, labels, positive).sum()],
        "torchvision": lambda: [sigmoid_focal_loss(logits, targets, reduction="sum")],
        "mmdet": lambda: [peer(logits, with_background)],
    }, [logits]


def _quality_focal(scene: Scene, count: int) -> Loss:
    logits, labels, positive = _classes(scene, count)
    quality = torch.rand_like(logits[:, 0]) * positive
    targets = labels.where(positive, CLASSES), quality
    peer = mmdet.QualityFocalLoss(reduction="sum")
    return {
        OURS: lambda: [ours.quality_focal_loss(logits, labels, quality).sum()],
        "mmdet": lambda: [peer(logits, targets)],
    }, [logits]


def _distribution_focal(scene: Scene, count: int) -> Loss:
    logits = torch.randn(4 * count, BINS, device=scene.device, requires_grad=True)
    targets = (BINS - 1.1) * torch.rand(4 * count, device=scene.device)
    peer = mmdet.DistributionFocalLoss(reduction="sum")
    return {
        OURS: lambda: [ours.distribution_focal_loss(logits, targets).sum()],
        "mmdet": lambda: [peer(logits, targets)],
    }, [logits]


def _giou(scene: Scene, count: int) -> Loss:
    (boxes, targets), peer = _boxes(scene, count), mmdet.GIoULoss(reduction="sum")
    return {
        OURS: lambda: [ours.giou_loss(boxes, targets).sum()],
        "torchvision": lambda: [generalized_box_iou_loss(boxes, targets, "sum")],
        "mmdet": lambda: [peer(boxes, targets)],
    }, [boxes]


def _smooth_l1(scene: Scene, count: int) -> Loss:
    (boxes, targets), peer = _boxes(scene, count), mmdet.SmoothL1Loss(0.11, reduction="sum")
    return {
        OURS: lambda: [ours.smooth_l1_loss(boxes, targets).sum()],
        "mmdet": lambda: [peer(boxes, targets)],
    }, [boxes]
