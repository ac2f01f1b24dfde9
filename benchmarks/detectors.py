"""Whole detectors: prediction, and a training step with its losses and AdamW."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks import assemblies
from benchmarks.harness import OURS, Benchmark, Contender, Settings
from unihead_models import create_model
from unihead_ops._measure import clocks

OBJECTS_PER_IMAGE = 7  # COCO's mean.
CLASSES = 80
Builders = dict[str, Callable[[], assemblies.Assembly]]


def detectors(settings: Settings) -> Iterator[Benchmark]:
    gfl, plain_head = create_model("gfl_unihead_r50"), create_model("gfl_r50")
    yield from _detector(settings, "GFL-UniHead", gfl, assemblies.convolution_peers(), plain_head)
    tsst = create_model("tsst_r50", dropout=0.0)
    yield from _detector(settings, "TSST", tsst, assemblies.attention_peers())


def _detector(
    settings: Settings,
    work: str,
    model: nn.Module,
    peers: Builders,
    plain_head: nn.Module | None = None,
) -> Iterator[Benchmark]:
    images, targets = _batch(settings)

    def predict(
        model: nn.Module, build: Callable[[], assemblies.Assembly], is_peer: bool
    ) -> Contender:
        assembly, model = build(), model.to(settings.device).eval()

        def best_scores() -> list[Tensor]:
            with assembly(), settings.autocast():
                detections = model(images)
            return [
                torch.cat([found["scores"], found["scores"].new_zeros(10)])[:10]
                for found in detections
            ]

        return Contender(best_scores, is_peer=is_peer)

    def train(
        model: nn.Module, build: Callable[[], assemblies.Assembly], is_peer: bool
    ) -> Contender:
        assembly, model = build(), copy.deepcopy(model).to(settings.device).train()
        # With a rate of zero the work is the same, and every step sees the same weights.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

        def step() -> list[Tensor]:
            with assembly(), settings.autocast():
                loss = torch.stack(list(model(images, targets).values())).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return [loss]

        return Contender(step, is_peer=is_peer)

    builders = {OURS: assemblies.ours, "eager": assemblies.eager, **peers}
    height, width = settings.image_size
    for pass_name, run in (("forward", predict), ("step", train)):
        contenders = {name: partial(run, model, build, True) for name, build in builders.items()}
        if plain_head is not None:
            contenders["plain head"] = partial(run, plain_head, assemblies.ours, False)
        yield Benchmark(
            work,
            f"ResNet-50, {height}×{width}",
            contenders,
            passes=(pass_name,),  # type: ignore[arg-type]
            tolerance=10 * clocks.tolerance(settings.dtype),
            can_capture=False,
        )


def _batch(settings: Settings) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    images, targets = [], []
    half_size = torch.tensor(settings.image_size[::-1]) / 2
    for _ in range(settings.inputs().batch):
        corners, sizes = torch.rand(2, OBJECTS_PER_IMAGE, 2) * half_size
        boxes = torch.cat([corners, corners + sizes.clamp_min(8)], dim=1)
        labels = torch.randint(CLASSES, (OBJECTS_PER_IMAGE,))
        images.append(torch.rand(3, *settings.image_size, device=settings.device))
        targets.append({"boxes": boxes.to(settings.device), "labels": labels.to(settings.device)})
    return images, targets
