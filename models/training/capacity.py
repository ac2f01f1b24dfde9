"""Refusing a run that cannot fit, before the system has to kill it."""

import copy
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from unihead_models.errors import UserError
from unihead_models.training.machine import PIXELS_PER_PASS, Machine
from unihead_models.training.recipe import Recipe

MAX_BATCH_SIZE = 4096
_TRIAL_SIDES = (128, 256)
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_batch_size(recipe: Recipe) -> None:
    """Raise if a step has more images than the limit."""
    if recipe.batch_size > MAX_BATCH_SIZE:
        raise UserError(
            f"A step may have up to {MAX_BATCH_SIZE:,} images, and --batch-size, as a multiple of "
            f"--accumulate and the processes, gives {recipe.batch_size:,}."
        )


def check_memory(
    model: nn.Module, sizes: np.ndarray, recipe: Recipe, passes: int, machine: Machine
) -> None:
    """Raise if a pass over the largest of the images of `sizes` cannot fit in a CPU's memory.

    A GPU needs no estimate, since it refuses an allocation that is too large.
    """
    short, long = recipe.image_size
    scales = np.minimum(short / sizes.min(axis=1), long / sizes.max(axis=1))
    images = recipe.batch_size // (passes * machine.nodes)
    pixels = images * (sizes.prod(axis=1) * scales**2).max()
    if machine.device != "cpu" or pixels <= PIXELS_PER_PASS or not (memory := installed_memory()):
        return
    needed = pixels * _kept_bytes_per_pixel(model) / (1 if machine.precision == "32" else 2)
    if needed > memory:
        raise UserError(
            f"A pass needs over {needed / 2**30:,.0f} GiB of memory, and this machine has "
            f"{memory / 2**30:,.0f}. Use a smaller --image-size or --batch-size, or a larger "
            "--accumulate."
        )


def installed_memory() -> int | None:
    """Return the bytes of memory that the machine or its container has, if the system says."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        limits.append(int(_CONTAINER_LIMIT.read_text()))
    return min(limits, default=None)


def _kept_bytes_per_pixel(model: nn.Module) -> float:
    """Measure what the backward pass needs kept. Between two sizes, the weights cancel out."""
    trial = copy.deepcopy(model).train()
    small, large = (_kept_bytes(trial, side) for side in _TRIAL_SIDES)
    return (large - small) / (_TRIAL_SIDES[1] ** 2 - _TRIAL_SIDES[0] ** 2)


def _kept_bytes(model: nn.Module, side: int) -> int:
    kept = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    target = {
        "boxes": torch.zeros(0, 4),
        "labels": torch.zeros(0, dtype=torch.int64),
        "masks": torch.zeros(0, side, side),
    }
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        model([torch.zeros(3, side, side)], [target])
    return sum(storage.nbytes() for storage in kept.values())
