"""The middle of a feed-forward layer: `hidden = GELU(input + bias)`.

A program takes `part_rows` × 64 values of contiguous `(rows, channels)` tensors. The backward pass
gives `hidden` again, and the program's share of the bias's gradient. An output may be the memory
of the input that it replaces.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from unihead_ops._backends.triton import ceil_div, launch, store

_BLOCK_CHANNELS = 64


def activate(**arguments: Any) -> None:
    activate_backward(grad_hidden=None, grad_input=None, bias_sums=None, **arguments)


def activate_backward(input: Tensor, part_rows: int, **arguments: Any) -> None:
    row_count, channels = input.shape
    launch(
        _bias_gelu,
        ceil_div(row_count, part_rows) * ceil_div(channels, _BLOCK_CHANNELS),
        input.device,
        input=input,
        row_count=row_count,
        CHANNELS=channels,
        BLOCK_ROWS=part_rows,
        BLOCK_CHANNELS=_BLOCK_CHANNELS,
        num_warps=8,
        **arguments,
    )


@triton.jit
def gelu(x):
    """The exact GELU, and its derivative."""
    cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return x * cdf, cdf + x * tl.exp(-0.5 * x * x) * 0.3989422804014327


@triton.jit(do_not_specialize=["row_count"])
def _bias_gelu(
    input,
    bias,
    hidden,
    grad_hidden,
    grad_input,
    bias_sums,
    row_count,
    CHANNELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    blocks = tl.cdiv(CHANNELS, BLOCK_CHANNELS)
    part = (tl.program_id(0) // blocks).to(tl.int64)
    rows = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    channels = tl.program_id(0) % blocks * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    offsets = rows * CHANNELS + channels[None, :]
    inside = (rows < row_count) & (channels[None, :] < CHANNELS)

    x = tl.load(input + offsets, inside, 0.0).to(tl.float32)
    value, slope = gelu(x + tl.load(bias + channels, channels < CHANNELS, 0.0).to(tl.float32))
    if grad_hidden is not None:
        grad = tl.load(grad_hidden + offsets, inside, 0.0).to(tl.float32) * slope
        store(grad_input + offsets, grad, inside)
        tl.store(bias_sums + part * CHANNELS + channels, tl.sum(grad, 0), channels < CHANNELS)
    store(hidden + offsets, value, inside)
