"""transformers' models, end to end, before and after `accelerate`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForObjectDetection, AutoModelForUniversalSegmentation

from benchmarks.harness import OURS, Benchmark, Contender, Settings
from benchmarks.harness.layers import with_lively_weights
from unihead_ops import accelerate
from unihead_ops._core import examples

STRIDE = 32  # RT-DETR's neck needs sides that are multiples of this,
SMALLEST_SIDE = 128  # and its decoder needs 300 pixels to choose its queries from.


def drop_in(settings: Settings) -> Iterator[Benchmark]:
    height, width = (max(SMALLEST_SIDE, side + -side % STRIDE) for side in settings.image_size)
    images = torch.randn(settings.inputs().batch, 3, height, width, device=settings.device)
    # Mask2Former's decoder thresholds its masks, which magnifies rounding. So its check reads
    # the pixel decoder, which holds all its deformable attention.
    for name, backbone, build, checked_output in (
        ("Deformable DETR", "ResNet-50", _deformable_detr, "last_hidden_state"),
        ("RT-DETR", "ResNet-50", _rt_detr, "last_hidden_state"),
        ("Mask2Former", "Swin-T", _mask2former, "pixel_decoder_last_hidden_state"),
    ):
        contender = partial(_contender, settings, images, build, checked_output)
        yield Benchmark(
            f"transformers {name}",
            f"{backbone}, {height}×{width}",
            {
                OURS: partial(contender, accelerated=True),
                "eager": partial(contender, accelerated=False),
            },
            passes=("forward",),
            tolerance=10 * examples.tolerance(settings.dtype),
            can_capture=False,
        )


def _contender(
    settings: Settings,
    images: Tensor,
    build: Callable[[], nn.Module],
    checked_output: str,
    accelerated: bool,
) -> Contender:
    torch.manual_seed(settings.seed)
    model = with_lively_weights(build())
    model.to(settings.device).eval().requires_grad_(False)
    if accelerated:
        accelerate(model)

    def forward() -> list[Tensor]:
        with settings.autocast():
            return [model(images)[checked_output]]

    return Contender(forward)


def _deformable_detr() -> nn.Module:
    backbone = AutoConfig.for_model("resnet", out_indices=[2, 3, 4])
    config = AutoConfig.for_model("deformable_detr", backbone_config=backbone, num_labels=91)
    return AutoModelForObjectDetection.from_config(config)


def _rt_detr() -> nn.Module:
    return AutoModelForObjectDetection.from_config(AutoConfig.for_model("rt_detr", num_labels=80))


def _mask2former() -> nn.Module:
    backbone = AutoConfig.for_model("swin", out_indices=[1, 2, 3, 4])
    config = AutoConfig.for_model("mask2former", backbone_config=backbone, num_labels=80)
    return AutoModelForUniversalSegmentation.from_config(config)
