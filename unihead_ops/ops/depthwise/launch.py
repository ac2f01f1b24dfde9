"""Allocates the outputs and runs the kernels of one link.

A task is one part of one image's level. Each leaves its sums in a row of its own, and PyTorch adds
the rows, so there are no atomics and results repeat.

Forward, `forward` convolves and sums, and `finish_moments` turns the sums into moments. The sums
are of distances from one of the level's own values, so a large mean does not spoil the variance.
Backward, `activation_backward` convolves again rather than have the GELU's input kept, and
`backward` gives the input's gradient and the sums for all the others.
"""

from typing import Any

import torch
from torch import Tensor

from unihead_ops.ops._buffers import new_buffer
from unihead_ops.ops._kernels import Tensors, run_kernel
from unihead_ops.ops._levels import level_tokens
from unihead_ops.ops._tensors import wide_type

_PART_TOKENS = 256


def forward(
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
) -> tuple[Tensor, Tensor, Tensor]:
    input = _side_by_side(input, len(weight))
    output = new_buffer(input, input.shape)
    output_moments, new_running = new_statistics(input, sizes, running)
    sums = pivots = None
    if running is not None:
        sums, pivots = _new_sums(input, sizes, kinds=2), torch.empty_like(output_moments[0])
    run_kernel(
        "depthwise",
        "forward",
        tokens={"input": input},
        tables=_tables(weight, bias, moments, scale, shift),
        outputs={"output": output, "sums": sums, "pivots": pivots},
        **_options(sizes, gelu),
    )
    if sums is not None:
        run_kernel(
            "depthwise",
            "finish_moments",
            tokens={"sums": sums.sum((1, 2))},
            tables={"pivots": pivots, "running": running},
            outputs={"moments": output_moments, "new_running": new_running},
            sizes=sizes,
            images=len(input),
            momentum=momentum,
            eps=eps,
        )
    return output, output_moments, new_running


def backward(
    grad_output: Tensor,
    grad_output_moments: Tensor | None,
    output_moments: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    sizes: list[int],
    gelu: bool,
) -> tuple[Tensor, Tensor]:
    """The input's gradient, and `(levels, taps + 5, C)` sums.

    Those are each level's share of the gradients of the taps, the bias, the scale and the shift,
    and the gradients of its two moments.
    """
    width, input = input.shape[2], _side_by_side(input, len(weight))
    tables = _tables(weight, bias, moments, scale, shift)
    grad_conv = grad_output
    if gelu:
        grad_conv = new_buffer(input, input.shape)
        measured = None if grad_output_moments is None else output_moments
        run_kernel(
            "depthwise",
            "activation_backward",
            tokens={"input": input, "grad_output": grad_output},
            tables=tables
            | {"output_moments": measured, "grad_output_moments": grad_output_moments},
            outputs={"grad_conv": grad_conv},
            **_options(sizes, gelu),
        )
    grad_input = new_buffer(input, input.shape)
    sums = _new_sums(input, sizes, kinds=weight.shape[-1] ** 2 + 5)
    run_kernel(
        "depthwise",
        "backward",
        tokens={"input": input, "grad_conv": grad_conv},
        tables=tables,
        outputs={"grad_input": grad_input, "sums": sums},
        **_options(sizes, gelu),
    )
    if width < len(weight):
        copies = grad_input.unflatten(2, (-1, width))
        grad_input = torch.sum(copies, 2, out=new_buffer(input, (*input.shape[:2], width)))
    return grad_input, sums.sum((1, 2))


def new_statistics(
    input: Tensor, sizes: list[int], running: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For the output's moments and the new running values. They are empty without `running`."""
    channels = 0 if running is None else input.shape[2]
    moments = input.new_empty(2, len(sizes) // 2, channels, dtype=wide_type(input))
    return moments, moments.new_empty(2, channels)


def _side_by_side(input: Tensor, channels: int) -> Tensor:
    if input.shape[2] == channels:
        return input
    copies = new_buffer(input, (*input.shape[:2], channels))
    copies.unflatten(2, (-1, input.shape[2])).copy_(input[:, :, None])
    return copies


def _tables(
    weight: Tensor, bias: Tensor, moments: Tensor | None, scale: Tensor | None, shift: Tensor | None
) -> Tensors:
    taps = weight.flatten(1).T.contiguous()
    return {"weight": taps, "bias": bias, "moments": moments, "scale": scale, "shift": shift}


def _options(sizes: list[int], gelu: bool) -> dict[str, Any]:
    return {"sizes": sizes, "parts": _parts(sizes), "gelu": gelu}


def _parts(sizes: list[int]) -> int:
    return -(-max(level_tokens(sizes)) // _PART_TOKENS)


def _new_sums(input: Tensor, sizes: list[int], kinds: int) -> Tensor:
    images, _, channels = input.shape
    shape = len(sizes) // 2, images, _parts(sizes), kinds, channels
    return new_buffer(input, shape, wide_type(input))
