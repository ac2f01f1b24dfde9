"""The Hungarian set loss, on a decoder's six outputs and on an encoder's tokens."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torchvision.ops import box_convert
from transformers.loss.loss_deformable_detr import (
    DeformableDetrHungarianMatcher,
    DeformableDetrImageLoss,
)

from benchmarks.harness import OURS, Benchmark, Settings
from benchmarks.harness.targets import CLASSES
from benchmarks.suites.parts.scene import Scene, scenes
from unihead_models.detectors.tsst import QUERIES
from unihead_models.parts.transformer.set_loss import WEIGHTS, set_losses


def set_loss(settings: Settings) -> Iterator[Benchmark]:
    for scene in scenes(settings, "decoder"):
        yield _benchmark(scene, "set loss, decoder", 6, QUERIES)
    for scene in scenes(settings, "encoder"):
        yield _benchmark(scene, "set loss, encoder", 1, sum(scene.grid().counts[:4]))


def _benchmark(scene: Scene, work: str, outputs: int, queries: int) -> Benchmark:
    shape = outputs, scene.batch, queries
    logits = (torch.randn(*shape, CLASSES, device=scene.device) - 4).requires_grad_()
    boxes = torch.rand(*shape, 4) * torch.tensor([1, 1, 0.4, 0.4])
    boxes = boxes.to(scene.device).requires_grad_()
    extent, count = scene.extents[0].repeat(2), sum(scene.objects.counts)
    objects = replace(scene.objects, boxes=scene.objects.boxes / extent)
    targets = [
        {"class_labels": t["labels"], "boxes": box_convert(t["boxes"] / extent, "xyxy", "cxcywh")}
        for t in scene.targets
    ]
    matcher = DeformableDetrHungarianMatcher(*WEIGHTS.values())
    criterion = DeformableDetrImageLoss(matcher, CLASSES, 0.25, ["labels", "boxes"])

    def ours() -> list[Tensor]:
        return [loss / count for loss in set_losses(logits, boxes, objects).values()]

    def transformers() -> list[Tensor]:
        pairs = zip(logits, boxes, strict=True)
        found = [criterion({"logits": x, "pred_boxes": y}, targets) for x, y in pairs]
        return [weight * torch.stack([f[name] for f in found]) for name, weight in WEIGHTS.items()]

    return scene.benchmark(work, {OURS: ours, "transformers": transformers}, [logits, boxes])
