"""The papers' training recipes, and the rules that fit them to a small data set or batch."""

import math
from dataclasses import dataclass

import torch
from torch import nn

from unihead_models.backbones.catalog import backbone_class
from unihead_models.common.choices import Strength
from unihead_models.data.transforms import Scaling
from unihead_models.detectors.factory import parse_name
from unihead_models.storage.card import PAPER_IMAGE_SIZE

# The papers' runs take at least this many steps, so one that takes fewer is called short.
LONG_RUN_STEPS = 10_000
LARGE_DATA_SET = 50_000  # From this many images, the papers' augmentation is enough.

_MIN_STEPS_PER_EPOCH = 50  # The default batch shrinks to give this many.
_MIN_STEPS = 1_000  # The default epochs grow to give this many,
_MAX_EPOCHS = 100  # up to this.
_WARMUP_START = 0.001
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.BatchNorm2d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class Recipe:
    """Everything about optimisation that a run's result depends on."""

    epochs: int
    batch_size: int  # images in a step, over all processes and accumulation
    steps_per_epoch: int
    image_size: tuple[int, int]
    scaling: Scaling
    learning_rate: float
    rate_factors: dict[str, float]  # for parameters whose names contain the key
    betas: tuple[float, float]
    weight_decay: float
    decay_norms: bool
    warmup_steps: int
    drop_after_epochs: tuple[int, ...] | None  # None: hold for half the run, then fall to zero
    gradient_clip: float | None
    augment: Strength
    flip: bool
    average: bool  # whether the weights that are scored and saved are a moving average
    short_run: bool  # whether the family's own changes for a short run apply

    def schedule(self, step: int) -> float:
        """Return the fraction of the learning rate to use at a step, counting from 0."""
        warmth = min(1, step / self.warmup_steps) if self.warmup_steps else 1
        warmup = _WARMUP_START + (1 - _WARMUP_START) * warmth
        if self.drop_after_epochs is None:
            return warmup * min(1, 2 * (1 - step / (self.epochs * self.steps_per_epoch)))
        epoch = step // self.steps_per_epoch
        return warmup * 0.1 ** sum(epoch >= drop for drop in self.drop_after_epochs)

    def optimizer(self, model: nn.Module, fused: bool) -> torch.optim.AdamW:
        """Return AdamW over the trainable parameters. The first group has the full rate."""
        norms = {p for m in model.modules() if isinstance(m, _NORMS) for p in m.parameters()}
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                factor = next((f for part, f in self.rate_factors.items() if part in name), 1.0)
                exempt = not self.decay_norms and (parameter in norms or "position_bias" in name)
                groups.setdefault((factor, 0 if exempt else self.weight_decay), []).append(
                    parameter
                )
        settings = [
            {
                "params": groups[factor, decay],
                "lr": self.learning_rate * factor,
                "weight_decay": decay,
            }
            for factor, decay in sorted(groups, reverse=True)
        ]
        return torch.optim.AdamW(settings, betas=self.betas, fused=fused or None)


def make_recipe(
    model: str,
    images: int,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    image_size: tuple[int, int] | None = None,
    learning_rate: float | None = None,
    augment: Strength | None = None,
    flip: bool = True,
    average: bool | None = None,
    batch_multiple: int = 1,
    pretrained: bool = True,
) -> Recipe:
    """Fill in what the user left open. On a data set of COCO's size, this is the paper's recipe."""
    family, _, backbone = parse_name(model)
    paper, short = family.paper_recipe, family.short_recipe
    is_detr = paper.follows_detr

    if batch_size is None:
        batch_size = min(
            paper.batch_size, 2 ** int(math.log2(max(2, images / _MIN_STEPS_PER_EPOCH)))
        )
    batch_size = math.ceil(batch_size / batch_multiple) * batch_multiple
    steps_per_epoch = math.ceil(images / batch_size)
    if epochs is None:
        epochs = max(paper.epochs, min(_MAX_EPOCHS, math.ceil(_MIN_STEPS / steps_per_epoch)))
    steps = epochs * steps_per_epoch
    is_short = steps < LONG_RUN_STEPS

    if learning_rate is None:
        # Adam's noise falls with the root of the batch. And it moves a weight by about the rate
        # at each step, so fewer steps need a higher rate, up to where training turns unstable.
        gain = math.sqrt(batch_size / paper.batch_size) * max(1, LONG_RUN_STEPS / steps)
        limit = 1 if is_detr and not is_short else short.max_rate_gain
        learning_rate = paper.learning_rate * min(gain, limit)

    if is_detr:
        factors = {"backbone.": 0.1, "sampling_offsets": 0.1}
        decay, drops = 1e-4, [0.8]
    else:
        factors = {}
        decay = backbone_class(backbone).weight_decay
        drops = [3 / 4 if epochs >= 36 else 2 / 3, 11 / 12]
    if is_short:
        factors = dict(short.rate_factors)
    if not pretrained:
        factors.pop("backbone.", None)
    augment = augment or ("paper" if images >= LARGE_DATA_SET else "standard")
    scaling: Scaling = "crop" if is_detr else "multiscale" if epochs >= 24 else "fixed"

    return Recipe(
        epochs=epochs,
        batch_size=batch_size,
        steps_per_epoch=steps_per_epoch,
        image_size=image_size or PAPER_IMAGE_SIZE,
        scaling=scaling if augment == "paper" else "fixed",
        learning_rate=learning_rate,
        rate_factors=factors,
        # Adam scales its steps by the gradients of the last 1 / (1 - β2) steps. That memory is
        # cut to a tenth of a short run, so that the first gradients do not rule all of it.
        betas=(0.9, 1 - 1 / min(1000, max(20, steps / 10))),
        weight_decay=decay,
        decay_norms=is_detr,
        warmup_steps=0 if is_detr and not is_short else min(500, steps // 10),
        drop_after_epochs=None if is_short else tuple(round(epochs * at) for at in drops),
        gradient_clip=short.gradient_clip if is_short else paper.gradient_clip,
        augment=augment,
        flip=flip,
        average=augment != "paper" if average is None else average,
        short_run=is_short,
    )
