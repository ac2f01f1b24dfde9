"""The integers that describe one convolution."""

from collections.abc import Sequence
from itertools import chain
from numbers import Integral
from typing import Any, NamedTuple

from torch import SymInt

from unihead_ops._core.levels import level_shapes

IntPair = int | Sequence[int]


def as_pair(name: str, value: IntPair, minimum: int) -> tuple[int, int]:
    numbers = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(numbers) != 2 or not all(isinstance(number, (Integral, SymInt)) for number in numbers):
        raise TypeError(f"{name} is {value!r}; expected an integer or a pair of them")
    if numbers[0] < minimum or numbers[1] < minimum:
        raise ValueError(f"{name} is {value!r}; expected at least {minimum}")
    return int(numbers[0]), int(numbers[1])


def output_sizes(
    sizes: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """The flat `[H0, W0, H1, W1, …]` of the output, from that of the input."""
    return [
        (size + 2 * padding[axis] - dilation[axis] * (kernel[axis] - 1) - 1) // stride[axis] + 1
        for shape in level_shapes(sizes)
        for axis, size in enumerate(shape)
    ]


class Geometry(NamedTuple):
    """Named as the fields of DeformConvParams, so that `_asdict()` goes straight to a launch."""

    input_levels: list[int]
    output_levels: list[int]
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    offset_groups: int

    @classmethod
    def of(cls, call: Any) -> "Geometry":
        """From the arguments of either pass."""
        _, group_channels, *kernel = call.weight.shape
        window = call.stride, call.padding, call.dilation
        return cls._make(
            (
                call.sizes,
                output_sizes(call.sizes, kernel, *window),
                *kernel,
                *chain(*window),
                call.input.shape[2] // group_channels,
                call.offset.shape[2] // (2 * kernel[0] * kernel[1]),
            )
        )
