"""Counts a detector's parameters and multiply-adds, without allocating or computing anything."""

from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from unihead_models.detectors.factory import create_model
from unihead_models.errors import UserError
from unihead_ops import use_backend


class Counts(NamedTuple):
    """A model's size and cost."""

    parameters: int  # trainable
    macs: int  # multiply-adds in convolutions and matrix products


def count(name: str, image_size: tuple[int, int] = (800, 1280), **options: Any) -> Counts:
    """Counts `create_model(name, **options)` on one image of `(height, width)`.

    It counts the eager form, as the papers do; the fused tower folds some of those products away.
    The R-CNNs are counted with 1,000 proposals and 100 masks.
    """
    if min(image_size) < 1:
        raise UserError(f"image_size must be positive; got {image_size}")
    with torch.device("meta"):
        model = create_model(name, **options).eval()
    parameters = sum(p.numel() for p in model.parameters() if p.requires_grad)
    model.requires_grad_(False)
    batch = model.pack([torch.empty(3, *image_size, device="meta")])
    with use_backend("eager"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        model.predict(batch)
    return Counts(parameters, counter.get_total_flops() // 2)
