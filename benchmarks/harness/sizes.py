"""Seeded random sizes, which keep a kernel from being fast only where it was tuned."""

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, TypeVar

from benchmarks.harness import Settings
from benchmarks.harness.inputs import Offsets, Shape, pyramid

Option = TypeVar("Option")

OFFSETS: tuple[Offsets, ...] = ("local", "scattered")
HEAD_SIZES = (8, 16, 24, 32, 64, 128)
SMALLEST_IMAGE_SIDE = 64
# Other models' deformable convolutions, as keywords for `Inputs.deform_conv2d`.
OTHER_LAYERS: dict[str, dict[str, Any]] = {
    **{f"BiRefNet {k}×{k}": {"channels": 64, "out_channels": 256, "kernel": k} for k in (1, 3, 7)},
    "BasicVSR++": {"channels": 128, "out_channels": 64, "offset_groups": 16},
    "EDVR": {"channels": 64, "offset_groups": 8},
    "CenterNet": {"channels": 64},
}


class Draw:
    """The choices of one case. They are dealt like cards, so `n` cases reach all of `n` options."""

    def __init__(self, seed: str, index: int) -> None:
        self._seed, self._index, self._turn = seed, index, 0

    def choice(self, options: Sequence[Option]) -> Option:
        self._turn += 1
        deck, place = divmod(self._index, len(options))
        return Random(f"{self._seed} {self._turn} {deck}").sample(options, len(options))[place]

    def between(self, low: float, high: float) -> float:
        """Evenly on a log scale. Four cases reach each quarter of it."""
        quarter = self.choice(range(4))
        within = Random(f"{self._seed} {self._turn} case {self._index}").random()
        return low * (high / low) ** ((quarter + within) / 4)


def draws(settings: Settings, name: str = "", share: float = 1) -> Iterator[Draw]:
    """Each name has its own cases. Costly work takes only a share of `--random`."""
    count = math.ceil(share * settings.random_cases)
    return (Draw(f"{settings.seed} {name}", index) for index in range(count))


def _most_elements(settings: Settings) -> int:
    return settings.pixels * (16 if settings.on_gpu else 1)


def draw_map(draw: Draw, settings: Settings, channels: int) -> tuple[int, Shape]:
    """A batch size and a map, over a 300-fold range of sizes."""
    batch = draw.choice([1, 1, 2, 3, 8])
    elements = _most_elements(settings) / draw.between(1, 300)
    return batch, _draw_shape(draw, elements / (batch * max(channels, 32)), 1)


def draw_pyramid(draw: Draw, settings: Settings, channels: int) -> tuple[int, list[Shape]]:
    batch, (height, width) = draw_map(draw, settings, channels)
    return batch, pyramid(8 * height, 8 * width, levels=draw.choice(range(1, 6)))


def draw_images(draw: Draw, least: float, most: float) -> tuple[int, Shape]:
    """A batch size and an image size, with between `least` and `most` pixels in all."""
    batch = draw.choice([1, 1, 2, 4])
    return batch, _draw_shape(draw, draw.between(least, most) / batch, SMALLEST_IMAGE_SIDE)


def _draw_shape(draw: Draw, pixels: float, least: int) -> Shape:
    height = max(least, round(pixels**0.5 * draw.between(0.6, 1.6)))
    return height, max(least, round(pixels / height))


def draw_convolution(draw: Draw) -> dict[str, Any]:
    """Keywords for `Inputs.deform_conv2d`: dense, grouped or depthwise."""
    channels = draw.choice([3, 24, 64, 96, 128, 320, 512, 1024, 2048])
    width = draw.choice([16, 64, 100, 256])
    groups = draw.choice([1, 1, draw.choice([4, 32]), channels])
    groups = math.gcd(groups, channels)
    return {
        "channels": channels,
        "out_channels": channels if groups > 1 else width,
        "kernel": draw.choice([3, 3, 3, 5]),
        "stride": draw.choice([1, 1, 2]),
        "groups": groups,
        "channels_last": draw.choice([False, True]),
    }


def draw_attention(
    draw: Draw, settings: Settings, is_decoder: bool = False
) -> tuple[int, list[Shape], dict[str, Any]]:
    """A batch size, levels, and keywords for `Inputs.ms_deform_attn`. Decoders have `queries`."""
    queries = draw.choice([100, 300, 1500] if is_decoder else [None, None, 100, 1500])
    heads, head_size = draw.choice([1, 4, 6, 8, 16]), draw.choice(HEAD_SIZES)
    batch, shapes = draw_pyramid(draw, settings, heads * head_size)
    if queries:  # An eager form's memory is some hundred times the queries'.
        queries = min(queries, math.ceil(_most_elements(settings) / (batch * heads * head_size)))
    options = {"queries": queries, "heads": heads, "head_size": head_size}
    return batch, shapes, options | {"points": draw.choice([1, 3, 4, 8])}


def label(batch: int, shape: Shape, options: dict[str, Any] | None = None) -> str:
    words = " ".join(f"{name}={value}" for name, value in (options or {}).items() if value)
    return f"{batch} of {shape[0]}×{shape[1]}" + (f", {words}" if words else "")
