"""Argument checks of one link of a depthwise chain."""

from torch import Tensor

from unihead_ops.ops._checks import (
    check_floats,
    check_given,
    check_level_count,
    check_not_empty,
    check_shape,
    check_tokens,
)


def check_depthwise(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    running: Tensor | None,
    sizes: list[int],
    gelu: bool,
    momentum: float,
    eps: float,
) -> None:
    vectors = {"bias": bias, "scale": scale, "shift": shift}
    check_given(weight=weight, bias=bias)
    check_floats(input=input, weight=weight, moments=moments, running=running, **vectors)
    check_tokens("input", input, sizes, "channels")
    check_level_count(len(sizes) // 2)
    check_not_empty("input", input, from_axis=1)
    check_shape("weight", weight, ("channels", 1, "height", "width"))

    copies = max(1, weight.shape[0] // input.shape[2])
    channels, side = copies * input.shape[2], 1 if weight.shape[3] == 1 else 3
    check_shape("weight", weight, (channels, 1, side, side))
    check_shape("moments", moments, (2, len(sizes) // 2, channels))
    check_shape("running", running, (2, channels))
    for name, vector in vectors.items():
        check_shape(name, vector, (channels,))
    if (scale is None) != (shift is None):
        raise ValueError("one of scale and shift is None; expected both or neither")
    if running is not None:
        _check_measurable(input, sizes, gelu)


def _check_measurable(input: Tensor, sizes: list[int], gelu: bool) -> None:
    if not gelu:
        raise ValueError("running needs gelu=True: only a GELU's output can be measured")
    check_not_empty("input", input)
    if any(side == 0 for side in sizes):
        raise ValueError(f"sizes is {sizes}; expected no empty level, since running is given")
