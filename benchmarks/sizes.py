"""Seeded random sizes, which keep a kernel from being fast only where it was tuned."""

import random
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import Settings
from unihead_ops._measure.inputs import Shape


def draws(settings: Settings) -> Iterator[random.Random]:
    return (random.Random(f"{settings.seed} {index}") for index in range(settings.random_cases))


def draw_map(draw: random.Random, settings: Settings, channels: int) -> tuple[int, Shape]:
    """A batch size and a map, spread evenly on a log scale over a 300-fold range of sizes."""
    batch = draw.choice([1, 1, 2, 3, 8])
    elements = settings.image_size[0] * settings.image_size[1] * (16 if settings.on_gpu else 1)
    pixels = elements * 300 ** -draw.random() / (batch * max(channels, 32))
    height = max(1, round(pixels**0.5 * 2 ** draw.uniform(-0.7, 0.7)))
    return batch, (height, max(1, round(pixels / height)))


def label(batch: int, shape: Shape, options: dict[str, Any]) -> str:
    words = (f"{name}={value}" for name, value in options.items() if value)
    return f"{batch} of {shape[0]}×{shape[1]}, {' '.join(words)}"
